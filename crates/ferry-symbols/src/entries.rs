//! Reads the attributes of DWARF's entries, and the layout of types.

use gimli::{AttributeValue, Reader as _, UnitRef};

use crate::dwarf::Reader;

/// Real types are not nested this deep.
pub const DEEPEST: usize = 32;

pub type Entry = gimli::DebuggingInformationEntry<Reader>;

pub fn follow(unit: UnitRef<'_, Reader>, entry: &Entry, attribute: gimli::DwAt) -> Option<Entry> {
    let AttributeValue::UnitRef(offset) = entry.attr_value(attribute)? else { return None };
    unit.entry(offset).ok()
}

pub fn number(entry: &Entry, attribute: gimli::DwAt) -> Option<usize> {
    entry.attr(attribute)?.udata_value().map(|value| value as usize)
}

pub fn name(unit: UnitRef<'_, Reader>, entry: &Entry) -> Option<String> {
    Some(unit.attr_string(entry.attr_value(gimli::DW_AT_name)?).ok()?.to_string_lossy().ok()?.into_owned())
}

pub fn children(unit: UnitRef<'_, Reader>, parent: &Entry) -> Vec<Entry> {
    let (mut found, mut tree) = (Vec::new(), unit.entries_tree(Some(parent.offset())).ok());
    let mut children = tree.as_mut().and_then(|tree| Some(tree.root().ok()?.children()));
    while let Some(child) = children.as_mut().and_then(|children| children.next().ok()?) {
        found.push(child.entry().clone());
    }
    found
}

/// With the base classes. There are none unless `kind` is a struct.
pub fn members(unit: UnitRef<'_, Reader>, kind: &Entry) -> Vec<Entry> {
    let mut members = children(unit, kind);
    members.retain(|child| matches!(child.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance));
    members
}

/// A member that says nothing has the default of its `holder`.
pub fn is_public(holder: &Entry, member: &Entry) -> bool {
    match member.attr_value(gimli::DW_AT_accessibility) {
        Some(stated) => stated == AttributeValue::Accessibility(gimli::DW_ACCESS_public),
        None => holder.tag() != gimli::DW_TAG_class_type,
    }
}

/// The type of a variable, member, pointer or array, without aliases and qualifiers.
pub fn type_of(unit: UnitRef<'_, Reader>, entry: &Entry) -> Option<Entry> {
    use gimli::{DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type};
    let inner = |entry: &Entry| follow(unit, entry, gimli::DW_AT_type);
    let wrappers = [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type];
    std::iter::successors(inner(entry), inner).take(DEEPEST).find(|kind| !wrappers.contains(&kind.tag()))
}

pub fn is_fortran(unit: UnitRef<'_, Reader>) -> bool {
    use gimli::{DW_LANG_Fortran03, DW_LANG_Fortran08, DW_LANG_Fortran77, DW_LANG_Fortran90, DW_LANG_Fortran95};
    let language = unit.entry(unit.header.root_offset()).ok().and_then(|root| root.attr_value(gimli::DW_AT_language));
    matches!(language, Some(AttributeValue::Language(language))
        if [DW_LANG_Fortran77, DW_LANG_Fortran90, DW_LANG_Fortran95, DW_LANG_Fortran03, DW_LANG_Fortran08].contains(&language))
}

/// `None` for a type whose size is not fixed.
pub fn size(unit: UnitRef<'_, Reader>, kind: &Entry) -> Option<usize> {
    let (mut kind, mut count) = (kind.clone(), 1_usize);
    for _ in 0..DEEPEST {
        match kind.tag() {
            _ if kind.attr_value(gimli::DW_AT_data_location).is_some() => return None,
            gimli::DW_TAG_array_type => {
                for dimension in children(unit, &kind) {
                    let first = || {
                        dimension
                            .attr(gimli::DW_AT_lower_bound)
                            .map_or(Some(is_fortran(unit).into()), |it| it.udata_value())
                    };
                    let extent =
                        || number(&dimension, gimli::DW_AT_upper_bound)?.checked_add(1)?.checked_sub(first()? as usize);
                    count = count.checked_mul(number(&dimension, gimli::DW_AT_count).or_else(extent)?)?;
                }
            }
            gimli::DW_TAG_pointer_type => return count.checked_mul(size_of::<usize>()),
            gimli::DW_TAG_typedef | gimli::DW_TAG_const_type | gimli::DW_TAG_volatile_type => {}
            _ => return count.checked_mul(number(&kind, gimli::DW_AT_byte_size)?),
        }
        kind = follow(unit, &kind, gimli::DW_AT_type)?;
    }
    None
}
