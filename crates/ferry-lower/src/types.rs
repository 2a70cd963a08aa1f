//! The types of variables, and their layout on x86-64.

use std::collections::HashSet;
use std::sync::Arc;

use crate::error::{Result, listing, refuse};
use crate::expr::Operator;
use crate::{Error, Expr};

/// Fortran's limit.
const MAX_RANK: usize = 15;
/// How deep types may lie inside each other.
pub(crate) const MAX_DEPTH: usize = 32;
/// No object is larger than the address space.
const MAX_SIZE: i64 = 1 << 47;
pub(crate) const POINTER_SIZE: i64 = 8;

/// Flang's array descriptor, which is `CFI_cdesc_t`: the data's address, 16 bytes about the type, then the dimensions.
pub(crate) mod descriptor {
    pub const DIMENSIONS: i64 = 24;
    pub const DIMENSION_SIZE: i64 = 24;
    /// Offsets in one dimension.
    pub const LOWER_BOUND: i64 = 0;
    pub const EXTENT: i64 = 8;
    /// What follows the dimensions when the elements are of a derived type.
    pub const ADDENDUM: i64 = 16;
}

/// A number. A Fortran `logical` or a C `bool` is the integer of its size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scalar {
    /// An 8-bit signed integer.
    I8,
    /// A 16-bit signed integer.
    I16,
    /// A 32-bit signed integer.
    I32,
    /// A 64-bit signed integer.
    I64,
    /// An 8-bit unsigned integer.
    U8,
    /// A 16-bit unsigned integer.
    U16,
    /// A 32-bit unsigned integer.
    U32,
    /// A 64-bit unsigned integer.
    U64,
    /// A 32-bit float.
    F32,
    /// A 64-bit float.
    F64,
}

impl Scalar {
    pub(crate) fn size(self) -> i64 {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

/// How the elements of an array follow each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The last subscript runs fastest, as in C.
    RowMajor,
    /// The first subscript runs fastest, as in Fortran.
    ColumnMajor,
}

/// The subscripts that one dimension of an array has.
#[derive(Debug, Clone)]
#[must_use]
pub struct Dimension {
    pub(crate) lower: Expr,
    pub(crate) end: End,
}

/// Where a run of subscripts ends.
#[derive(Debug, Clone)]
pub(crate) enum End {
    Length(Expr),
    Last(Expr),
    Open,
}

impl Dimension {
    /// `extent` elements, counted from 0.
    pub fn extent(extent: impl Into<Expr>) -> Self {
        Self { lower: 0.into(), end: End::Length(extent.into()) }
    }

    /// From `lower` up to and with `upper`. It is empty if `upper` is the smaller.
    pub fn bounds(lower: impl Into<Expr>, upper: impl Into<Expr>) -> Self {
        Self { lower: lower.into(), end: End::Last(upper.into()) }
    }

    /// From `lower` to an unknown end, like the slowest dimension of an assumed-size array.
    pub fn open(lower: impl Into<Expr>) -> Self {
        Self { lower: lower.into(), end: End::Open }
    }

    fn constant_extent(&self) -> Result<Option<i64>> {
        Ok(match &self.end {
            End::Length(length) => match length.constant()? {
                Some(length @ ..0) => refuse!("a dimension cannot have {length} elements"),
                length => length,
            },
            End::Last(upper) => (upper.clone() - self.lower.clone() + 1).constant()?.map(|extent| extent.max(0)),
            End::Open => None,
        })
    }
}

/// The type of a variable. Clones share their parts.
#[derive(Debug, Clone)]
pub struct Type(Arc<Layout>);

#[derive(Debug)]
struct Layout {
    shape: Shape,
    /// `None` for an array whose bounds are not all constant.
    size: Option<i64>,
    align: i64,
    depth: usize,
    has_allocatables: bool,
}

#[derive(Debug)]
pub(crate) enum Shape {
    Scalar(Scalar),
    /// The array of unknown length that it points to.
    Pointer(Array),
    Struct(Vec<Member>),
    Array(Array),
    Allocatable {
        element: Type,
        rank: usize,
    },
}

#[derive(Debug)]
pub(crate) struct Array {
    pub element: Type,
    pub order: Order,
    /// As they are written.
    pub dimensions: Vec<Dimension>,
}

#[derive(Debug)]
pub(crate) struct Member {
    pub name: String,
    pub offset: i64,
    pub ty: Type,
}

impl From<Scalar> for Type {
    fn from(scalar: Scalar) -> Self {
        let (shape, align) = (Shape::Scalar(scalar), scalar.size());
        Self(Arc::new(Layout { shape, size: Some(align), align, depth: 0, has_allocatables: false }))
    }
}

impl Type {
    /// A pointer to elements of the type `to`, which may be the rows of a row-major array.
    ///
    /// # Errors
    /// If `to` could be neither an element nor a row of an array.
    pub fn pointer(to: impl Into<Self>) -> Result<Self, Error> {
        let to = to.into();
        let (element, row) = match to.shape() {
            Shape::Array(Array { element, order: Order::RowMajor, dimensions }) => (element, &dimensions[..]),
            _ => (&to, &[][..]),
        };
        let dimensions = [Dimension::open(0)].into_iter().chain(row.iter().cloned()).collect();
        let pointee = Array::new(element.clone(), Order::RowMajor, dimensions)?;
        Self::made_of([&to], Shape::Pointer(pointee), Some(POINTER_SIZE), POINTER_SIZE)
    }

    /// A struct or derived type with C's layout.
    ///
    /// # Errors
    /// If it has no members, two of one name, or one whose size is not constant.
    pub fn structure(members: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Result<Self, Error> {
        let (mut placed, mut names, mut size, mut align) = (Vec::new(), HashSet::new(), 0, 1);
        for (name, ty) in members {
            let name = name.into();
            let Some(member_size) = ty.0.size else { refuse!("the member `{name}` needs constant bounds") };
            if !names.insert(name.clone()) {
                refuse!("there are two members named `{name}`");
            }
            let offset = round_up(size, ty.0.align);
            (size, align) = (checked_size(offset + member_size)?, align.max(ty.0.align));
            placed.push(Member { name, offset, ty });
        }
        if placed.is_empty() {
            refuse!("a struct needs at least one member");
        }
        let parts: Vec<_> = placed.iter().map(|member| member.ty.clone()).collect();
        Self::made_of(&parts, Shape::Struct(placed), Some(round_up(size, align)), align)
    }

    /// A contiguous array. The dimensions come in the order of their subscripts.
    ///
    /// # Errors
    /// Unless it has 1 to 15 dimensions, of which only the slowest may be open, and elements that are not arrays and
    /// have no allocatable in them.
    pub fn array(
        element: impl Into<Self>,
        order: Order,
        dimensions: impl IntoIterator<Item = Dimension>,
    ) -> Result<Self, Error> {
        let element = element.into();
        let array = Array::new(element.clone(), order, dimensions.into_iter().collect())?;
        let mut size = element.0.size;
        for dimension in &array.dimensions {
            let both = size.zip(dimension.constant_extent()?);
            size = both.map(|(size, extent)| checked_size(Operator::Multiply.apply(size, extent)?)).transpose()?;
        }
        Self::made_of([&element], Shape::Array(array), size, element.0.align)
    }

    /// A Fortran allocatable array. The variable is its descriptor, as flang lays that out.
    ///
    /// # Errors
    /// As for [`array`](Self::array).
    pub fn allocatable(element: impl Into<Self>, rank: usize) -> Result<Self, Error> {
        let element = element.into();
        check_array(&element, rank)?;
        let addendum = if matches!(element.shape(), Shape::Struct(_)) { descriptor::ADDENDUM } else { 0 };
        let size = descriptor::DIMENSIONS + rank as i64 * descriptor::DIMENSION_SIZE + addendum;
        Self::made_of([&element.clone()], Shape::Allocatable { element, rank }, Some(size), POINTER_SIZE)
    }

    fn made_of<'a>(
        parts: impl IntoIterator<Item = &'a Self>,
        shape: Shape,
        size: Option<i64>,
        align: i64,
    ) -> Result<Self> {
        let (mut depth, mut has_allocatables) = (0, matches!(shape, Shape::Allocatable { .. }));
        for part in parts {
            (depth, has_allocatables) = (depth.max(part.0.depth + 1), has_allocatables || part.has_allocatables());
        }
        if depth > MAX_DEPTH {
            refuse!("types may be nested at most {MAX_DEPTH} deep");
        }
        Ok(Self(Arc::new(Layout { shape, size, align, depth, has_allocatables })))
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// Only an array can lack a constant size.
    pub(crate) fn size(&self) -> Result<i64> {
        self.0.size.ok_or_else(|| Error::new("its bounds must be constant"))
    }

    pub(crate) fn has_allocatables(&self) -> bool {
        self.0.has_allocatables
    }

    /// `owner` is what messages call the variable of this type.
    pub(crate) fn member(&self, owner: &str, name: &str) -> Result<&Member> {
        let Shape::Struct(members) = self.shape() else { refuse!("`{owner}` is not a struct, so it has no `{name}`") };
        let Some(member) = members.iter().find(|member| member.name == name) else {
            refuse!("`{owner}` has no member `{name}`; it has {}", listing(members.iter().map(|it| &*it.name)))
        };
        Ok(member)
    }
}

impl Array {
    fn new(element: Type, order: Order, dimensions: Vec<Dimension>) -> Result<Self> {
        check_array(&element, dimensions.len())?;
        let (slowest, which) = if order == Order::RowMajor { (0, "first") } else { (dimensions.len() - 1, "last") };
        if dimensions.iter().enumerate().any(|(index, it)| index != slowest && matches!(it.end, End::Open)) {
            refuse!("only the {which} dimension may have an unknown extent");
        }
        Ok(Self { element, order, dimensions })
    }
}

fn check_array(element: &Type, rank: usize) -> Result<()> {
    if !(1..=MAX_RANK).contains(&rank) {
        refuse!("an array has 1 to {MAX_RANK} dimensions, not {rank}");
    }
    if matches!(element.shape(), Shape::Array(_)) {
        refuse!("an element cannot be an array; give one array all the dimensions");
    }
    if element.has_allocatables() {
        refuse!("an element cannot hold allocatables; describe a construct for one element, and call it in a loop");
    }
    Ok(())
}

fn round_up(size: i64, align: i64) -> i64 {
    (size + align - 1) / align * align
}

fn checked_size(size: i64) -> Result<i64> {
    if size > MAX_SIZE {
        refuse!("{size} bytes are more than the address space holds");
    }
    Ok(size)
}
