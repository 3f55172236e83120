"""`bpfload probe`: whole programs generated from a probe definition, with no compiler."""
