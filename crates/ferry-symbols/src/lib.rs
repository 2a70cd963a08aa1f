//! What the symbols that compilers make are called in the source: C++'s, Fortran's, and those of kernels.

#![forbid(unsafe_code)]

#[cfg(feature = "dwarf")]
pub mod dwarf;
#[cfg(feature = "dwarf")]
pub mod entries;
pub mod openacc;
#[cfg(feature = "dwarf")]
pub mod variables;

use cpp_demangle::DemangleOptions;

/// How the names of clang's and Flang's kernels start.
pub const KERNEL_PREFIX: &str = "__omp_offloading_";
/// Flang's name for a `program` unit.
pub const FORTRAN_MAIN: &str = "_QQmain";
pub const GFORTRAN_MAIN: &str = "MAIN__";
/// In the name of a function that GCC has made from a region, this follows the name of the one that it stood in.
pub const GCC_REGION: &str = "._omp_fn.";

/// The mangled function and the line in a kernel's name: `__omp_offloading_DEVICE_FILE_FUNCTION_lLINE[_COUNT]`.
pub fn kernel_origin(name: &str) -> Option<(&str, u32)> {
    let (function, line) = name.strip_prefix(KERNEL_PREFIX)?.splitn(3, '_').nth(2)?.rsplit_once("_l")?;
    Some((function, line.split(['_', '.']).next()?.parse().ok()?))
}

pub fn is_fortran(symbol: &str) -> bool {
    fortran_scopes(symbol).is_some() || gfortran_scopes(symbol).is_some() || symbol.starts_with(GFORTRAN_MAIN)
}

/// gfortran writes `grid` in the module `heat` as `__heat_MOD_grid`.
fn gfortran_scopes(symbol: &str) -> Option<(&str, &str)> {
    symbol.strip_prefix("__")?.split_once("_MOD_")
}

/// Flang writes each scope as a capital letter and a name in lower case: `_QMheatEgrid` is `grid` in `heat`.
fn fortran_scopes(symbol: &str) -> Option<impl Iterator<Item = &str>> {
    Some(symbol.strip_prefix("_Q")?.split(|letter: char| letter.is_ascii_uppercase()).filter(|it| !it.is_empty()))
}

/// The name with its scopes, and without parameters: `mesh::Grid<double>::relax`, or `heat::grid`.
pub fn demangle(symbol: &str) -> String {
    // GCC numbers local symbols and regions after a dot, and ferry adds their place after an `@`.
    let symbol = symbol.split_once('@').map_or(symbol, |(own, _)| own.split('.').next().unwrap_or(own));
    if symbol == GFORTRAN_MAIN {
        return "main program".into();
    }
    if let Some((module, name)) = gfortran_scopes(symbol) {
        return format!("{module}::{name}");
    }
    if let Some(scopes) = fortran_scopes(symbol) {
        return scopes.collect::<Vec<_>>().join("::");
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.and_then(|parsed| parsed.demangle_with_options(&options).ok()).unwrap_or_else(|| symbol.into())
}

/// The name without its scopes: `relax`, or `grid`.
pub fn unqualified(symbol: &str) -> String {
    let (name, mut depth) = (demangle(symbol), 0);
    let is_separator = |letter: char| {
        depth += i32::from(letter == '>') - i32::from(letter == '<');
        letter == ':' && depth <= 0
    };
    name.rsplit(is_separator).next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_named_after_its_function() {
        for (kernel, function, line) in [
            ("803_2a1f_main_l12", "main", 12),
            ("803_2a1f_add_lower_l7_1", "add_lower", 7),
            ("803_2a1f__ZN4mesh4GridIdE5relaxEi_l40", "mesh::Grid<double>::relax", 40),
            ("803_2a1f__QMheatPstep_all_l9", "heat::step_all", 9),
        ] {
            let kernel = format!("{KERNEL_PREFIX}{kernel}");
            assert_eq!(kernel_origin(&kernel).map(|(it, line)| (demangle(it), line)), Some((function.into(), line)));
        }
        assert_eq!(kernel_origin("f"), None);
    }

    #[test]
    fn symbols_lose_their_scopes() {
        let symbols = ["table2", "_ZL5table", "_ZN4mesh6level2E", "_QMmeshEgrid_1", "_ZN1a1vINS_1bEEE"];
        assert_eq!(symbols.map(unqualified), ["table2", "table", "level2", "grid_1", "v<a::b>"]);
    }
}
