//! Makes sense of the names and positions that Flang sends.
//!
//! A directive's position has no file, and that of a `target` construct is missing altogether. But a variable's name
//! comes with the file that declares it, and a kernel is named after its procedure and line.

#![forbid(unsafe_code)]

use std::ffi::CStr;

use crate::{Item, MapType, Name, Position, kernel_origin};

/// What stands in place of a directive's file.
pub(crate) const NO_FILE: &str = "FIRModule";
/// How the text starts that stands for the name of a variable from an included file.
pub(crate) const INCLUDED: &str = "loc(";

/// `_QMheatEgrid` is `grid`: scopes are marked by capitals, and names have none.
pub(crate) fn demangled(symbol: &str) -> Option<&str> {
    symbol.strip_prefix("_Q")?.rsplit(|letter: char| letter.is_ascii_uppercase()).next()
}

impl Position {
    /// The position of a `target` construct that maps `variables`, if Flang compiled it.
    #[cold]
    pub fn of_flang_kernel(kernel: &CStr, variables: impl IntoIterator<Item = Name>) -> Option<Self> {
        let file = variables.into_iter().find_map(Name::fortran_source)?;
        let (procedure, line) = kernel_origin(kernel.to_str().ok()?)?;
        let function = demangled(procedure).unwrap_or(procedure.trim_end_matches('_')).to_owned();
        Some(Self { file, function, line, column: 0 })
    }
}

impl Item {
    /// Flang maps an optional argument that is absent with its full size, at address zero. The data of an allocatable
    /// or a pointer is told apart by its descriptor.
    #[cold]
    pub fn is_absent_argument(&self) -> bool {
        self.base.is_null() && self.slot.is_null() && self.name.is_fortran()
    }
}

/// The name to show for `data`. For an allocatable or a pointer in a clause, Flang sends three items
/// in a row and names only the first: the descriptor, its first word, and the data.
#[inline]
pub(crate) fn name_of_pointee(data: &Item, earlier: &[Item]) -> Name {
    match earlier {
        [.., descriptor, word]
            if word.name == data.name && word.begin == data.slot && !data.flags.contains(MapType::IMPLICIT) =>
        {
            let holds_the_rest = descriptor.range().holds(data.slot + word.len) && descriptor.is_member();
            if holds_the_rest { descriptor.name } else { data.name }
        }
        _ => data.name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Location;

    const FROM_INCLUDE: &CStr = cr#"loc(fused<#fir<loc_kind_array[ base,  inclusion]>>["c.h":1:11, "heat.f":6:1])"#;

    #[test]
    fn a_kernel_gives_its_procedure_and_line() {
        let place = |kernel, names: &[&'static CStr]| {
            let position = Position::of_flang_kernel(kernel, names.iter().copied().map(Name::from_static))?;
            Some(format!("{position} in {}", position.function))
        };
        let names = [c";grid.mod;unknown;3;22;;", c";heat.f90;t;3;9;;"];
        assert_eq!(place(c"__omp_offloading_fe00_9c__QMheatPstep_l2_l40_1", &names).unwrap(), "heat.f90:40 in step_l2");
        assert_eq!(place(c"__omp_offloading_fe00_9c_solve__l7", &[FROM_INCLUDE]).unwrap(), "heat.f:7 in solve");
        assert_eq!(place(c"__omp_offloading_fe00_9c_main_l7", &[c";a[0:n];main.c;3;9;;"]), None);
    }

    #[test]
    fn a_directive_borrows_the_file_of_its_variable() {
        let directive = Location::from_static(c";FIRModule;solve;9;3;;");
        let place = |name| directive.position_of(Name::from_static(name)).unwrap().to_string();
        assert_eq!(place(c";heat.f90;t;3;9;;"), "heat.f90:9:3");
        assert_eq!(place(c";grid.mod;unknown;3;22;;"), "<solve>:9:3");
    }

    #[test]
    fn only_fortran_names_are_shown_as_names() {
        let expression = |text| Name::from_static(text).expression();
        assert_eq!(expression(c"_QMheatEgrid").unwrap(), "grid");
        assert_eq!(expression(c";grid.mod;unknown;3;22;;"), None);
        assert_eq!(expression(FROM_INCLUDE), None);
    }
}
