"""ObjectSpec + Target -> Plan."""
