"""The names of DWARF's tags, attributes and forms, without `DW_TAG_`, `DW_AT_` and `DW_FORM_`."""

from __future__ import annotations


def numbered(runs: dict[int, str]) -> dict[int, str]:
    """Each run of names counts up from its key. A dash stands for a number that has no name."""
    names = (pair for first, run in runs.items() for pair in enumerate(run.split(), first))
    return {number: name for number, name in names if name != "-"}


TAGS = numbered(
    {
        0x00: """null array_type class_type entry_point enumeration_type formal_parameter - -
            imported_declaration - label lexical_block - member - pointer_type""",
        0x10: """reference_type compile_unit string_type structure_type - subroutine_type typedef
            union_type unspecified_parameters variant common_block common_inclusion inheritance
            inlined_subroutine module ptr_to_member_type""",
        0x20: """set_type subrange_type with_stmt access_declaration base_type catch_block
            const_type constant enumerator file_type friend namelist namelist_item packed_type
            subprogram template_type_param""",
        0x30: """template_value_param thrown_type try_block variant_part variable volatile_type
            dwarf_procedure restrict_type interface_type namespace imported_module unspecified_type
            partial_unit imported_unit - condition""",
        0x40: """shared_type type_unit rvalue_reference_type template_alias coarray_type
            generic_subrange dynamic_type atomic_type call_site call_site_parameter skeleton_unit
            immutable_type""",
        0x4106: """GNU_template_template_param GNU_template_parameter_pack
            GNU_formal_parameter_pack GNU_call_site GNU_call_site_parameter""",
    }
)
ATTRIBUTES = numbered(
    {
        0x01: "sibling location name - - - - - ordering - byte_size bit_offset bit_size",
        0x10: """stmt_list low_pc high_pc language - discr discr_value visibility import
            string_length common_reference comp_dir const_value containing_type default_value""",
        0x20: """inline is_optional lower_bound - - producer - prototyped - - return_addr -
            start_scope - bit_stride upper_bound""",
        0x31: """abstract_origin accessibility address_class artificial base_types
            calling_convention count data_member_location decl_column decl_file decl_line
            declaration discr_list encoding external""",
        0x40: """frame_base friend identifier_case macro_info namelist_item priority segment
            specification static_link type use_location variable_parameter virtuality
            vtable_elem_location allocated associated""",
        0x50: """data_location byte_stride entry_pc use_UTF8 extension ranges trampoline
            call_column call_file call_line description binary_scale decimal_scale small
            decimal_sign digit_count""",
        0x60: """picture_string mutable threads_scaled explicit object_pointer endianity elemental
            pure recursive signature main_subprogram data_bit_offset const_expr enum_class
            linkage_name string_length_bit_size""",
        0x70: """string_length_byte_size rank str_offsets_base addr_base rnglists_base - dwo_name
            reference rvalue_reference macros call_all_calls call_all_source_calls
            call_all_tail_calls call_return_pc call_value call_origin""",
        0x80: """call_parameter call_pc call_tail_call call_target call_target_clobbered
            call_data_location call_data_value noreturn alignment export_symbols deleted defaulted
            loclists_base""",
        0x2007: "MIPS_linkage_name",
        0x2107: "GNU_vector",
        0x210F: """GNU_odr_signature GNU_template_name GNU_call_site_value GNU_call_site_data_value
            GNU_call_site_target GNU_call_site_target_clobbered GNU_tail_call
            GNU_all_tail_call_sites GNU_all_call_sites GNU_all_source_call_sites GNU_macros
            GNU_deleted""",
        0x2130: """GNU_dwo_name GNU_dwo_id GNU_ranges_base GNU_addr_base GNU_pubnames GNU_pubtypes
            GNU_discriminator GNU_locviews GNU_entry_view""",
    }
)
FORMS = numbered(
    {
        0x01: """addr - block2 block4 data2 data4 data8 string block block1 data1 flag sdata strp
            udata""",
        0x10: """ref_addr ref1 ref2 ref4 ref8 ref_udata indirect sec_offset exprloc flag_present
            strx addrx ref_sup4 strp_sup data16 line_strp""",
        0x20: """ref_sig8 implicit_const loclistx rnglistx ref_sup8 strx1 strx2 strx3 strx4 addrx1
            addrx2 addrx3 addrx4""",
        0x1F01: "GNU_addr_index GNU_str_index",
        0x1F20: "GNU_ref_alt GNU_strp_alt",
    }
)
TAG_NUMBERS = {name: number for number, name in TAGS.items()}
ATTRIBUTE_NUMBERS = {name: number for number, name in ATTRIBUTES.items()}
