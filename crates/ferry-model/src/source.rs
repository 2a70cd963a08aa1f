//! Source positions and variable names. They stay pointers into the program until something is reported.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::hash::{Hash, Hasher};

use crate::{HostAddr, HostRange};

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

impl Position {
    /// The position of a `target` construct that has no location, from its kernel and its `variables`.
    #[cold]
    pub fn of_kernel(kernel: &CStr, variables: impl IntoIterator<Item = Name>) -> Option<Self> {
        variables.into_iter().find_map(|name| name.0.read(|notation, text| (notation.kernel_position)(kernel, text)))
    }
}

/// How one family of compilers writes locations and names. Its front end has one of these.
#[derive(Debug)]
pub struct Notation {
    /// Of a location, given the name of one of its directive's items.
    pub position: fn(&CStr, Option<&CStr>) -> Option<Position>,
    pub location_is_fortran: fn(&CStr) -> bool,
    pub expression: fn(&CStr) -> Option<String>,
    pub declaration: fn(&CStr) -> Option<Position>,
    pub name_is_fortran: fn(&CStr) -> bool,
    /// Of a kernel, given the name of one of its construct's items.
    pub kernel_position: fn(&CStr, &CStr) -> Option<Position>,
}

impl Notation {
    /// A name is its expression, and nothing has a position.
    pub const PLAIN: Self = Self {
        position: |_, _| None,
        location_is_fortran: |_| false,
        expression: |text| Some(text.to_string_lossy().into_owned()),
        declaration: |_| None,
        name_is_fortran: |_| false,
        kernel_position: |_, _| None,
    };
}

/// Where a directive stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Location(Text);

impl Location {
    /// # Safety
    /// `text` must be null, or a C string that outlives every use of the result.
    #[inline]
    pub unsafe fn new(text: *const c_char, notation: &'static Notation) -> Self {
        Self(Text { address: HostAddr::of(text), notation: Some(notation) })
    }

    /// `None` if the program was built without debug information.
    pub fn position(self) -> Option<Position> {
        self.position_of(Name::default())
    }

    /// The position of a directive that lists `variable`, which may know a file that the directive does not.
    pub fn position_of(self, variable: Name) -> Option<Position> {
        self.0.read(|notation, text| (notation.position)(text, variable.0.get()))
    }

    pub fn is_fortran(self) -> bool {
        self.0.read(|notation, text| Some((notation.location_is_fortran)(text))).unwrap_or(false)
    }
}

/// The expression of a list item, such as `a[1:4]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Name(Text);

impl Name {
    /// # Safety
    /// `text` must be null, or a C string that outlives every use of the result.
    #[inline]
    pub unsafe fn new(text: *const c_char, notation: &'static Notation) -> Self {
        Self(Text { address: HostAddr::of(text), notation: Some(notation) })
    }

    pub fn from_static(text: &'static CStr, notation: &'static Notation) -> Self {
        Self(Text { address: HostAddr::of(text.as_ptr()), notation: Some(notation) })
    }

    /// `None` if the program was built without debug information.
    pub fn expression(self) -> Option<String> {
        self.0.read(|notation, text| (notation.expression)(text))
    }

    /// The text in its compiler's notation, for a quick look.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.get().map_or(&[], CStr::to_bytes)
    }

    /// Where the variable is declared. The function is not known.
    pub fn declaration(self) -> Option<Position> {
        self.0.read(|notation, text| (notation.declaration)(text))
    }

    pub fn is_fortran(self) -> bool {
        self.0.read(|notation, text| Some((notation.name_is_fortran)(text))).unwrap_or(false)
    }

    #[inline]
    pub fn or(self, other: Self) -> Self {
        if self.0.address.is_null() { other } else { self }
    }
}

/// Two are equal if they have one address.
#[derive(Clone, Copy, Default)]
struct Text {
    address: HostAddr,
    notation: Option<&'static Notation>,
}

impl Text {
    fn get(&self) -> Option<&CStr> {
        // SAFETY: a `Location` or a `Name` is made only from null or from a C string that outlives it.
        (!self.address.is_null()).then(|| unsafe { CStr::from_ptr(self.address.as_ptr()) })
    }

    fn read<T>(&self, read: impl FnOnce(&Notation, &CStr) -> Option<T>) -> Option<T> {
        read(self.notation?, self.get()?)
    }
}

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl Eq for Text {}

impl Hash for Text {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.address.hash(state);
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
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
            if let Some(kept) = text.get().filter(|_| library.holds(text.address)).map(|text| self.keep(text)) {
                text.address = HostAddr::of(kept.as_ptr());
            }
        }
    }
}

#[test]
fn a_rescued_name_outlives_its_text() {
    let text = CString::from(c"field");
    let library = HostRange::new(HostAddr::of(text.as_ptr()), 1);
    // SAFETY: the name is rescued before the text is dropped.
    let mut name = unsafe { Name::new(text.as_ptr(), &Notation::PLAIN) };
    Retainer::default().rescue(&mut name, &mut Location::default(), library);
    text.into_bytes().fill(b'x');
    assert_eq!(name.expression().unwrap(), "field");
}
