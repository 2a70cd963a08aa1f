//! Reads the texts in which clang and Flang give positions and names.
//!
//! A location is `;file;function;line;column;;`. A name is `;expression;file;line;column;;`, or a bare symbol. Flang 22
//! has the expression and the file the other way round.
//!
//! Flang gives a `target` construct no location, and up to 22 its other locations no file. But a variable's name comes
//! with the file that declares it, and a kernel is named after its procedure and line.

use std::ffi::CStr;

use ferry_model::{Location, Notation, Position};
use ferry_symbols::{is_fortran, kernel_origin, unqualified};

use crate::layout::Ident;

/// What Flang has in place of a directive's file.
const NO_FILE: &str = "FIRModule";
/// How the text starts that Flang has in place of the name of a variable from an included file.
const INCLUDED: &str = "loc(";

pub static NOTATION: Notation = Notation {
    position,
    location_is_fortran: |text| fields(text).is_some_and(|(file, ..)| is_fortran_file(&file)),
    expression,
    declaration,
    name_is_fortran,
    kernel_position,
};

/// # Safety
/// `ident` must be null or valid, and its text must outlive every use of the result.
#[inline]
pub unsafe fn location(ident: *const Ident) -> Location {
    // SAFETY: a valid `ident_t` points to a C string.
    unsafe { Location::new(ident.as_ref().map_or(std::ptr::null(), |ident| ident.text), &NOTATION) }
}

fn fields(text: &CStr) -> Option<(String, String, u32, u32)> {
    let text = text.to_string_lossy();
    let mut fields = text.strip_prefix(';')?.trim_end_matches(';').rsplitn(4, ';');
    let column = fields.next()?.parse().ok()?;
    let line = fields.next()?.parse().ok()?;
    let second = fields.next()?.to_owned();
    Some((fields.next()?.to_owned(), second, line, column))
}

fn position(location: &CStr, variable: Option<&CStr>) -> Option<Position> {
    let (mut file, function, line, column) = fields(location)?;
    if file == NO_FILE {
        file = variable.and_then(fortran_source).unwrap_or_else(|| format!("<{}>", fortran_name(&function)));
    }
    (line != 0).then_some(Position { file, function, line, column })
}

fn kernel_position(kernel: &CStr, variable: &CStr) -> Option<Position> {
    let (file, (procedure, line)) = (fortran_source(variable)?, kernel_origin(kernel.to_str().ok()?)?);
    let function = if is_fortran(procedure) { unqualified(procedure) } else { procedure.trim_end_matches('_').into() };
    Some(Position { file, function, line, column: 0 })
}

/// The expression and the declaration in a name.
fn name_fields(name: &CStr) -> Option<(String, Position)> {
    let (first, second, line, column) = fields(name)?;
    // This tells Flang 22's `;main.f;s;` from clang's `;s.f;main.c;`. No Fortran name has a dot or a slash,
    // but its subscripts may.
    let is_reversed = is_fortran_file(&first) && !second.split('(').next().unwrap_or_default().contains(['.', '/']);
    let (expression, file) = if is_reversed { (second, first) } else { (first, second) };
    Some((expression, Position { file, function: String::new(), line, column }))
}

fn expression(name: &CStr) -> Option<String> {
    let expression = match name_fields(name) {
        Some((expression, _)) => expression,
        None => fortran_name(&Some(name.to_string_lossy()).filter(|bare| !bare.starts_with(INCLUDED))?),
    };
    (!expression.is_empty() && expression != "unknown").then_some(expression)
}

fn declaration(name: &CStr) -> Option<Position> {
    name_fields(name).map(|(_, position)| position).filter(|position| position.line != 0)
}

fn name_is_fortran(name: &CStr) -> bool {
    name_fields(name).is_some_and(|(_, position)| is_fortran_file(&position.file))
}

/// The Fortran file that was being compiled, unless the variable comes from a module of another file.
fn fortran_source(name: &CStr) -> Option<String> {
    let text = name.to_string_lossy();
    if text.starts_with(INCLUDED) {
        return text.rsplit('"').nth(1).map(String::from);
    }
    name_fields(name).map(|(_, it)| it.file).filter(|file| is_fortran_file(file) && extension(file) != "mod")
}

fn fortran_name(symbol: &str) -> String {
    if is_fortran(symbol) { unqualified(symbol) } else { symbol.into() }
}

fn extension(file: &str) -> String {
    file.rsplit_once('.').map_or_else(String::new, |(_, extension)| extension.to_ascii_lowercase())
}

fn is_fortran_file(file: &str) -> bool {
    let extensions = ["f", "for", "ftn", "fpp", "f77", "f90", "f95", "f03", "f08", "f18", "mod"];
    file == NO_FILE || extensions.contains(&&*extension(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM_INCLUDE: &CStr = cr#"loc(fused<#fir<loc_kind_array[ base,  inclusion]>>["c.h":1:11, "heat.f":6:1])"#;

    #[test]
    fn a_location_gives_its_position() {
        let found = position(c";src/a;b.c;main;18;3;;", None).unwrap();
        assert_eq!((found.to_string().as_str(), found.function.as_str()), ("src/a;b.c:18:3", "main"));
        for text in [c";unknown;unknown;0;0;;", c"", c";;;", c";a.c;f;x;1;;"] {
            assert_eq!(position(text, None), None);
        }
    }

    #[test]
    fn names_are_read_in_either_field_order() {
        assert_eq!(expression(c";a[1:4];a.cpp;18;16;;").unwrap(), "a[1:4]");
        assert_eq!(expression(c";s.f;a.c;1;1;;").unwrap(), "s.f");
        assert_eq!(expression(c";heat.F90;grid;3;9;;").unwrap(), "grid");
        assert!([c";heat.F90;grid;3;9;;", c";grid;heat.F90;3;9;;"].into_iter().all(name_is_fortran));
        assert_eq!(expression(c";heat.F90;grid(1:n/2);3;9;;").unwrap(), "grid(1:n/2)");
        assert_eq!(expression(c"counter").unwrap(), "counter");
        assert_eq!(expression(c"_QMheatEgrid").unwrap(), "grid");
        for text in [c";unknown;unknown;0;0;;", c";grid.mod;unknown;3;22;;", FROM_INCLUDE] {
            assert_eq!(expression(text), None);
        }
    }

    #[test]
    fn a_kernel_gives_its_procedure_and_line() {
        let place = |kernel, name| kernel_position(kernel, name).map(|it| format!("{it} in {}", it.function));
        let kernel = c"__omp_offloading_fe00_9c__QMheatPstep_l2_l40_1";
        assert_eq!(place(kernel, c";heat.f90;t;3;9;;").unwrap(), "heat.f90:40 in step_l2");
        assert_eq!(place(kernel, c";grid.mod;unknown;3;22;;"), None);
        assert_eq!(place(c"__omp_offloading_fe00_9c_solve__l7", FROM_INCLUDE).unwrap(), "heat.f:7 in solve");
        assert_eq!(place(c"__omp_offloading_fe00_9c_main_l7", c";a[0:n];main.c;3;9;;"), None);
    }

    #[test]
    fn a_directive_borrows_the_file_of_its_variable() {
        let place = |name| position(c";FIRModule;solve;9;3;;", Some(name)).unwrap().to_string();
        assert_eq!(place(c";heat.f90;t;3;9;;"), "heat.f90:9:3");
        assert_eq!(place(c";grid.mod;unknown;3;22;;"), "<solve>:9:3");
    }
}
