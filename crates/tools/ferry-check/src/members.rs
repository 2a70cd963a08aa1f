//! Names the member of a struct that lies at an offset.

use ferry_check_wire::Member;
use ferry_symbols::entries::{DEEPEST, Entry, follow, is_fortran, members, name, number, size};
use gimli::UnitRef;

use crate::debug_info::{DebugInfo, Reader};

/// `expression` is such as `mesh` or `grid->rows[i]`, in the code at `code` and `line`. If it is a pointer, the offset
/// is one in what that points to.
pub fn at(info: &DebugInfo, code: usize, line: u32, expression: &str, offset: usize) -> Option<Member> {
    let unit = info.context.find_dwarf_and_unit(code as u64).skip_all_loads()?;
    let mut names = path(expression).into_iter();
    let mut kind = variable(unit, &names.next()?, line)?;
    for name in names {
        let holder = element(unit, kind)?;
        let member =
            members(unit, &holder).into_iter().find(|member| self::name(unit, member).as_ref() == Some(&name))?;
        kind = follow(unit, &member, gimli::DW_AT_type)?;
    }
    let is_pointer = is_pointer(unit, &kind);
    let holder = element(unit, kind.clone())?;
    let (len, is_array) = (size(unit, &holder).filter(|&len| len != 0)?, is_array(unit, &kind));
    let is_fortran = is_fortran(unit);
    let mut text = match (is_array || offset >= len, is_pointer) {
        _ if is_fortran => format!("{expression}%"),
        (true, _) => format!("{expression}[{}].", offset / len),
        (false, true) => format!("{expression}->"),
        (false, false) => format!("{expression}."),
    };
    let (mut holder, mut offset, mut last) = (holder, offset % len, None);
    for _ in 0..DEEPEST {
        let place = |member: &Entry| number(member, gimli::DW_AT_data_member_location).filter(|&start| start <= offset);
        let Some(member) = members(unit, &holder).into_iter().filter(|it| place(it).is_some()).max_by_key(place) else {
            break;
        };
        offset -= place(&member)?;
        holder = plain(unit, follow(unit, &member, gimli::DW_AT_type)?)?;
        // A base class and an anonymous struct have no name.
        if let Some(name) = name(unit, &member) {
            text.extend([
                if last.is_none() {
                    ""
                } else if is_fortran {
                    "%"
                } else {
                    "."
                },
                &name,
            ]);
            last = Some(holder.clone());
        }
    }
    Some(Member { expression: text, is_pointer: last?.tag() == gimli::DW_TAG_pointer_type })
}

/// The names in an expression, without those in its subscripts.
fn path(expression: &str) -> Vec<String> {
    let mut depth = 0;
    let outside = expression.replace("->", ".").replace("(*this)", "this").replace('%', ".");
    let outside = outside.chars().filter(|&letter| {
        depth += i32::from(matches!(letter, '[' | '(')) - i32::from(matches!(letter, ']' | ')'));
        depth == 0 && !matches!(letter, ']' | ')' | '*')
    });
    String::from_iter(outside).split('.').map(|name| name.trim().into()).collect()
}

/// The type of the variable of that name whose declaration comes closest before `line`.
fn variable(unit: UnitRef<'_, Reader>, wanted: &str, line: u32) -> Option<Entry> {
    let (mut entries, mut found) = (unit.entries(), Vec::new());
    while let Some(entry) = entries.next_dfs().ok()? {
        let is_variable = matches!(entry.tag(), gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter);
        if is_variable && name(unit, entry).as_deref() == Some(wanted) {
            let distance = (line as usize).wrapping_sub(number(entry, gimli::DW_AT_decl_line).unwrap_or(0));
            found.extend(follow(unit, entry, gimli::DW_AT_type).map(|kind| (distance, kind)));
        }
    }
    // Each class has its own `this`, and none has a line.
    let is_ambiguous = wanted == "this" && found.windows(2).any(|pair| pair[0].1.offset() != pair[1].1.offset());
    found.into_iter().filter(|_| !is_ambiguous).min_by_key(|(distance, _)| *distance).map(|(_, kind)| kind)
}

fn strip(unit: UnitRef<'_, Reader>, kind: Entry, more: &[gimli::DwTag]) -> Option<Entry> {
    use gimli::{DW_TAG_const_type, DW_TAG_reference_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type};
    let wrappers =
        [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type, DW_TAG_reference_type];
    let mut chain = std::iter::successors(Some(kind), |kind| follow(unit, kind, gimli::DW_AT_type)).take(DEEPEST);
    chain.find(|kind| !wrappers.contains(&kind.tag()) && !more.contains(&kind.tag()))
}

fn plain(unit: UnitRef<'_, Reader>, kind: Entry) -> Option<Entry> {
    strip(unit, kind, &[])
}

/// What an array holds or a pointer points to, or else the type itself.
fn element(unit: UnitRef<'_, Reader>, kind: Entry) -> Option<Entry> {
    let kind = plain(unit, kind)?;
    let kind = if kind.tag() == gimli::DW_TAG_pointer_type { follow(unit, &kind, gimli::DW_AT_type)? } else { kind };
    strip(unit, kind, &[gimli::DW_TAG_array_type])
}

fn is_pointer(unit: UnitRef<'_, Reader>, kind: &Entry) -> bool {
    plain(unit, kind.clone()).is_some_and(|kind| kind.tag() == gimli::DW_TAG_pointer_type)
}

fn is_array(unit: UnitRef<'_, Reader>, kind: &Entry) -> bool {
    plain(unit, kind.clone()).is_some_and(|kind| kind.tag() == gimli::DW_TAG_array_type)
}

#[test]
fn a_path_has_no_subscripts() {
    assert_eq!(path("grid->rows[i + s.n].cell"), ["grid", "rows", "cell"]);
    assert_eq!(path("field%tiles(k)%u"), ["field", "tiles", "u"]);
}
