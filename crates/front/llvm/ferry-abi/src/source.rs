//! Source positions and variable names. They stay pointers into the program until something is reported.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt;

use crate::layout::Ident;
use crate::{HostAddr, HostRange, flang};

/// A place in the program's source.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Position {
    pub file: String,
    pub function: String,
    pub line: u32,
    pub column: u32,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        if self.column == 0 { Ok(()) } else { write!(f, ":{}", self.column) }
    }
}

/// The mangled function and the line in a kernel's name: `__omp_offloading_DEVICE_FILE_FUNCTION_lLINE[_COUNT]`.
pub fn kernel_origin(name: &str) -> Option<(&str, u32)> {
    let (function, line) = name.strip_prefix("__omp_offloading_")?.splitn(3, '_').nth(2)?.rsplit_once("_l")?;
    Some((function, line.split('_').next()?.parse().ok()?))
}

/// Where a directive stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Location(Text);

impl Location {
    /// # Safety
    /// `ident` must be null or valid, and its text must outlive every use of the result.
    #[inline]
    pub unsafe fn new(ident: *const Ident) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { ident.as_ref() }.map_or_else(Text::default, |ident| Text(HostAddr::of(ident.text))))
    }

    /// `text` has the form `;file;function;line;column;;`.
    pub fn from_static(text: &'static CStr) -> Self {
        Self(Text(HostAddr::of(text.as_ptr())))
    }

    /// `None` if the program was built without debug information.
    pub fn position(self) -> Option<Position> {
        self.position_of(Name::default())
    }

    /// The position of a directive that lists `variable`, which may know a file that the directive does not.
    pub fn position_of(self, variable: Name) -> Option<Position> {
        let (mut file, function, line, column) = self.0.fields()?;
        if file == flang::NO_FILE {
            file = variable
                .fortran_source()
                .unwrap_or_else(|| format!("<{}>", flang::demangled(&function).unwrap_or(&function)));
        }
        (line != 0).then_some(Position { file, function, line, column })
    }

    pub fn is_fortran(self) -> bool {
        self.0.fields().is_some_and(|(file, ..)| is_fortran_file(&file))
    }
}

/// The expression of a list item, such as `a[1:4]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Name(Text);

impl Name {
    /// # Safety
    /// `text` must be null, or a C string that outlives every use of the result.
    #[inline]
    pub unsafe fn new(text: *const c_char) -> Self {
        Self(Text(HostAddr::of(text)))
    }

    /// `text` is a bare name, or has the form `;expression;file;line;column;;`.
    pub fn from_static(text: &'static CStr) -> Self {
        Self(Text(HostAddr::of(text.as_ptr())))
    }

    /// `None` if the program was built without debug information.
    pub fn expression(self) -> Option<String> {
        let expression = match self.0.fields() {
            Some((first, second, ..)) if is_fortran_file(&first) && !is_source_file(&second) => second,
            Some((first, ..)) => first,
            None => {
                let bare = Some(self.0.get()?.to_string_lossy()).filter(|bare| !bare.starts_with(flang::INCLUDED))?;
                flang::demangled(&bare).unwrap_or(&bare).to_owned()
            }
        };
        (!expression.is_empty() && expression != "unknown").then_some(expression)
    }

    /// Where the variable is declared. The function is not known.
    pub fn declaration(self) -> Option<Position> {
        let (first, second, line, column) = self.0.fields()?;
        let file = if self.is_fortran() { first } else { second };
        (line != 0).then_some(Position { file, function: String::new(), line, column })
    }

    /// The Fortran file that was being compiled, unless the variable comes from a module of another file.
    pub(crate) fn fortran_source(self) -> Option<String> {
        let text = self.0.get()?.to_string_lossy();
        if text.starts_with(flang::INCLUDED) {
            return text.rsplit('"').nth(1).map(String::from);
        }
        self.0.fields().map(|(file, ..)| file).filter(|file| self.is_fortran() && extension(file) != "mod")
    }

    pub(crate) fn or(self, other: Self) -> Self {
        if self.0.0.is_null() { other } else { self }
    }

    pub fn is_fortran(self) -> bool {
        self.0.fields().is_some_and(|(first, second, ..)| is_fortran_file(&first) && !is_source_file(&second))
    }
}

fn extension(file: &str) -> String {
    file.rsplit_once('.').map_or_else(String::new, |(_, extension)| extension.to_ascii_lowercase())
}

fn is_fortran_file(file: &str) -> bool {
    let extensions = ["f", "for", "ftn", "fpp", "f77", "f90", "f95", "f03", "f08", "f18", "mod"];
    file == flang::NO_FILE || extensions.contains(&&*extension(file))
}

/// Tells clang's `;s.f;main.c;` from Flang's `;main.f;s;`. No Fortran name has a dot or a slash.
fn is_source_file(text: &str) -> bool {
    text.contains(['.', '/'])
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Text(HostAddr);

impl Text {
    fn get(&self) -> Option<&CStr> {
        // SAFETY: whoever made the `Location` or `Name` promised a live C string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0.as_ptr()) })
    }

    fn fields(self) -> Option<(String, String, u32, u32)> {
        let text = self.get()?.to_string_lossy();
        let mut fields = text.strip_prefix(';')?.trim_end_matches(';').rsplitn(4, ';');
        let column = fields.next()?.parse().ok()?;
        let line = fields.next()?.parse().ok()?;
        let second = fields.next()?.to_owned();
        Some((fields.next()?.to_owned(), second, line, column))
    }
}

/// Keeps copies of texts whose library is about to be unloaded. Equal texts share one copy, which is never freed.
#[derive(Default)]
pub struct Retainer(HashMap<CString, &'static CStr>);

impl Retainer {
    pub fn keep(&mut self, text: &CStr) -> &'static CStr {
        self.0.entry(text.to_owned()).or_insert_with(|| Box::leak(text.into()))
    }

    /// Repoints `name` and `location` at copies, where they lie in `library`.
    pub fn rescue(&mut self, name: &mut Name, location: &mut Location, library: HostRange) {
        for text in [&mut name.0, &mut location.0] {
            if let Some(kept) = text.get().filter(|_| library.holds(text.0)).map(|text| self.keep(text)) {
                text.0 = HostAddr::of(kept.as_ptr());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_gives_its_position() {
        let position = Location::from_static(c";src/a;b.c;main;18;3;;").position().unwrap();
        assert_eq!((position.to_string().as_str(), position.function.as_str()), ("src/a;b.c:18:3", "main"));
        for text in [c";unknown;unknown;0;0;;", c"", c";;;", c";a.c;f;x;1;;"] {
            assert_eq!(Location::from_static(text).position(), None);
        }
    }

    #[test]
    fn names_are_read_in_either_field_order() {
        let expression = |text| Name::from_static(text).expression();
        assert_eq!(expression(c";a[1:4];a.cpp;18;16;;").unwrap(), "a[1:4]");
        assert_eq!(expression(c";s.f;a.c;1;1;;").unwrap(), "s.f");
        assert_eq!(expression(c";heat.F90;grid;3;9;;").unwrap(), "grid");
        assert_eq!(expression(c"counter").unwrap(), "counter");
        assert_eq!(expression(c";unknown;unknown;0;0;;"), None);
        assert_eq!(Name::default().expression(), None);
    }

    #[test]
    fn a_rescued_name_outlives_its_text() {
        let text = CString::from(c";field;a.c;1;1;;");
        let library = HostRange::new(HostAddr::of(text.as_ptr()), 1);
        // SAFETY: the name is rescued before the text is dropped.
        let mut name = unsafe { Name::new(text.as_ptr()) };
        Retainer::default().rescue(&mut name, &mut Location::default(), library);
        text.into_bytes().fill(b'x');
        assert_eq!(name.expression().unwrap(), "field");
    }
}
