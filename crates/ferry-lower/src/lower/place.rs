//! Finds the bytes that an item names.
//!
//! For `real(8) :: a(0:9, 3:n)`, the section `a(:, 5:6)` has the strides 8 and 80. It starts `(5 - 3) * 80` bytes
//! into the array, and is one run of 160 bytes.

use std::collections::HashMap;

use super::ir::{Address, Body, Int};
use crate::error::{Result, listing, refuse};
use crate::expr::{Evaluator, Leaf, Operator};
use crate::item::Step;
use crate::types::{Array, End, Shape, descriptor};
use crate::{Expr, Item, Order, Scalar, Subscript, Type};

/// A function that is being built, and the variables that it can reach.
pub struct Frame<'a> {
    pub body: Body,
    pub parameters: HashMap<&'a str, &'a Type>,
    pub globals: &'a HashMap<&'a str, &'a Type>,
}

/// The bytes of an item.
#[derive(Clone)]
pub struct Place<'a> {
    /// The item as it would be written.
    pub name: String,
    /// Set if the bytes lie outside the variable.
    pub holder: Option<Holder>,
    /// Whether the item, or else its holder, is a member or an element on the way to one.
    pub nested: bool,
    /// The variable's address, or the holder's value.
    pub base: Address,
    pub offset: Int,
    /// With `repeats`, the bytes of one run.
    pub size: Int,
    /// The dimensions that leave gaps, fastest first.
    pub repeats: Vec<Repeat>,
    /// The item's type, unless it is a section.
    pub whole: Option<&'a Type>,
}

/// `count` copies of something, `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Repeat {
    pub count: Int,
    pub stride: Int,
}

/// The pointer or descriptor through which an item is reached.
#[derive(Clone)]
pub struct Holder {
    pub name: String,
    /// Where it lies in its variable.
    pub offset: Int,
    pub size: i64,
    pub is_descriptor: bool,
}

/// One dimension of an array at run time.
struct Axis {
    lower: Int,
    extent: Option<Int>,
}

/// The elements that a subscript takes from an axis.
#[derive(Clone, Copy)]
struct Selection {
    /// How many lie before the first.
    skipped: Int,
    count: Int,
    step: Int,
}

impl Evaluator for Frame<'_> {
    type Value = Int;

    fn leaf(&mut self, leaf: &Leaf) -> Result<Int> {
        let (variable, members) = match leaf {
            Leaf::Constant(value) => return Ok(Int::Constant(*value)),
            Leaf::Load { variable, members } => (variable, members),
        };
        let (address, mut ty) = self.variable(variable)?;
        let (mut name, mut offset) = (variable.clone(), 0);
        for member in members {
            let member = ty.member(&name, member)?;
            (name, offset, ty) = (format!("{name}.{}", member.name), offset + member.offset, &member.ty);
        }
        match *ty.shape() {
            Shape::Scalar(scalar) if !matches!(scalar, Scalar::F32 | Scalar::F64) => {
                let address = self.body.offset(&address, Int::Constant(offset));
                Ok(self.body.load_int(&address, scalar.size(), scalar.is_signed_integer()))
            }
            _ => refuse!("`{name}` is used in an expression, but is not an integer"),
        }
    }

    fn apply(&mut self, operator: Operator, left: Int, right: Int) -> Result<Int> {
        self.body.arithmetic(operator, left, right)
    }
}

impl<'a> Frame<'a> {
    pub fn variable(&self, name: &str) -> Result<(Address, &'a Type)> {
        match (self.parameters.get(name), self.globals.get(name)) {
            (Some(ty), _) => Ok((Address(format!("%{name}")), ty)),
            (None, Some(ty)) => Ok((Address(format!("@{name}")), ty)),
            (None, None) => {
                let mut known: Vec<_> = self.parameters.keys().copied().collect();
                known.sort_unstable();
                refuse!("`{name}` is neither a global nor one of the parameters, which are {}", listing(known))
            }
        }
    }

    pub fn place(&mut self, item: &Item) -> Result<Place<'a>> {
        let (base, mut ty) = self.variable(&item.variable)?;
        let (name, offset, size) = (item.variable.clone(), Int::ZERO, Int::ZERO);
        let mut place =
            Place { name, holder: None, nested: false, base, offset, size, repeats: Vec::new(), whole: None };
        let mut steps = &item.steps[..];
        loop {
            let is_array = matches!(ty.shape(), Shape::Array(_) | Shape::Allocatable { .. });
            match steps {
                [] if !is_array => return Ok(Place { size: Int::Constant(ty.size()?), whole: Some(ty), ..place }),
                [Step::Member(name), rest @ ..] => {
                    let member = ty.member(&place.name, name)?;
                    place.offset = self.body.add(place.offset, Int::Constant(member.offset))?;
                    (place.name, place.nested) = (format!("{}.{name}", place.name), true);
                    (ty, steps) = (&member.ty, rest);
                }
                _ => {
                    let (element, order, axes) = self.enter_array(&mut place, ty)?;
                    let subscripts = take_subscripts(&mut place.name, &mut steps, order, axes.len())?;
                    self.cut(&mut place, element, order, &axes, &subscripts)
                        .map_err(|it| it.about(format_args!("`{}`", place.name)))?;
                    if steps.is_empty() {
                        return Ok(place);
                    }
                    if place.holder.is_some() {
                        refuse!(
                            "an item ends after its pointer or allocatable, at `{}`; describe a construct for one \
                             element, and call it with that element",
                            place.name
                        );
                    }
                    if subscripts.len() < axes.len() || subscripts.iter().any(|subscript| subscript.end.is_some()) {
                        refuse!("nothing may follow the section `{}`", place.name);
                    }
                    (ty, place.nested) = (element, true);
                }
            }
        }
    }

    /// Moves `place` to the first element of the array that its variable of the type `ty` is or points to.
    fn enter_array(&mut self, place: &mut Place<'a>, ty: &'a Type) -> Result<(&'a Type, Order, Vec<Axis>)> {
        let mut follow = |is_descriptor| -> Result<Address> {
            let slot = self.body.offset(&place.base, place.offset);
            place.holder =
                Some(Holder { name: place.name.clone(), offset: place.offset, size: ty.size()?, is_descriptor });
            (place.base, place.offset) = (self.body.load_pointer(&slot), Int::ZERO);
            Ok(slot)
        };
        let Array { element, order, dimensions } = match ty.shape() {
            Shape::Array(array) => array,
            Shape::Pointer(array) => follow(false).map(|_| array)?,
            Shape::Allocatable { element, rank } => {
                let slot = follow(true)?;
                let mut field = |index: usize, field: i64| {
                    let offset = descriptor::DIMENSIONS + index as i64 * descriptor::DIMENSION_SIZE + field;
                    let address = self.body.offset(&slot, Int::Constant(offset));
                    self.body.load_int(&address, 8, true)
                };
                let axis = |index| Axis {
                    lower: field(index, descriptor::LOWER_BOUND),
                    extent: Some(field(index, descriptor::EXTENT)),
                };
                return Ok((element, Order::ColumnMajor, (0..*rank).map(axis).collect()));
            }
            Shape::Scalar(_) | Shape::Struct(_) => refuse!("`{}` has no dimension left for a subscript", place.name),
        };
        let mut axes = Vec::new();
        for dimension in dimensions {
            let mut axis = || -> Result<Axis> {
                let lower = dimension.lower.evaluate(self)?;
                Ok(Axis { lower, extent: self.count(lower, &dimension.end, Int::ONE)? })
            };
            axes.push(axis().map_err(|error| error.about(format_args!("in the bounds of `{}`", place.name)))?);
        }
        Ok((element, *order, axes))
    }

    /// How many subscripts lie between `first` and `end`, if that is known.
    fn count(&mut self, first: Int, end: &End, step: Int) -> Result<Option<Int>> {
        match end {
            End::Length(length) => length.evaluate(self).map(Some),
            End::Last(last) => last.evaluate(self).and_then(|last| self.count_up_to(first, last, step)).map(Some),
            End::Open => Ok(None),
        }
    }

    fn count_up_to(&mut self, first: Int, last: Int, step: Int) -> Result<Int> {
        let before = self.body.subtract(first, step)?;
        let distance = self.body.subtract(last, before)?;
        let count = self.body.arithmetic(Operator::Divide, distance, step)?;
        Ok(self.body.max(count, Int::ZERO))
    }

    /// Narrows `place`, which is at the start of an array, to a section of it.
    fn cut(
        &mut self,
        place: &mut Place<'a>,
        element: &Type,
        order: Order,
        axes: &[Axis],
        subscripts: &[&Subscript],
    ) -> Result<()> {
        let all = Subscript::all();
        let mut pairs: Vec<_> = axes.iter().zip(subscripts.iter().copied().chain(std::iter::repeat(&all))).collect();
        if order == Order::RowMajor {
            pairs.reverse();
        }
        let mut stride = Int::Constant(element.size()?);
        place.size = stride;
        // Whether the faster dimensions are taken whole, so that this one continues their run.
        let mut unbroken = true;
        for (axis, subscript) in pairs {
            let Selection { skipped, count, step } = self.select(axis, subscript)?;
            let skipped_bytes = self.body.multiply(skipped, stride)?;
            place.offset = self.body.add(place.offset, skipped_bytes)?;
            if matches!(count, Int::ZERO | Int::ONE) || unbroken && step == Int::ONE {
                place.size = self.body.multiply(place.size, count)?;
            } else {
                place.repeats.push(Repeat { count, stride: self.body.multiply(stride, step)? });
            }
            unbroken &= step == Int::ONE && skipped == Int::ZERO && Some(count) == axis.extent;
            stride = self.body.multiply(stride, axis.extent.unwrap_or(Int::ONE))?;
        }
        if place.holder.as_ref().is_some_and(|holder| holder.is_descriptor) {
            // The bounds of an array that is not allocated mean nothing.
            let absent = self.body.value(format!("icmp eq ptr {}, null", place.base));
            let counts = place.repeats.iter_mut().map(|repeat| &mut repeat.count);
            for value in counts.chain([&mut place.offset, &mut place.size]).filter(|value| **value != Int::ZERO) {
                *value = self.body.int(format!("select i1 {absent}, i64 0, i64 {value}"));
            }
        }
        Ok(())
    }

    fn select(&mut self, axis: &Axis, subscript: &Subscript) -> Result<Selection> {
        let mut or = |expr: &Option<Expr>, default| expr.as_ref().map_or(Ok(default), |expr| expr.evaluate(self));
        let (first, step) = (or(&subscript.first, axis.lower)?, or(&subscript.step, Int::ONE)?);
        if let Int::Constant(step @ ..=0) = step {
            refuse!("a step must be positive, not {step}");
        }
        let skipped = self.body.subtract(first, axis.lower)?;
        let stated = subscript.end.as_ref().map_or(Ok(Some(Int::ONE)), |end| self.count(first, end, step))?;
        let count = match (stated, axis.extent) {
            (Some(count), _) => count,
            (None, Some(extent)) if (skipped, step) == (Int::ZERO, Int::ONE) => extent,
            (None, Some(extent)) => {
                let last = self.body.subtract(extent, Int::ONE)?;
                self.count_up_to(skipped, last, step)?
            }
            (None, None) => refuse!("the extent is unknown, so a section must say where it ends"),
        };
        let selection = Selection { skipped, count, step };
        check_bounds(axis, subscript, selection)?;
        Ok(selection)
    }
}

/// Takes the subscripts of one array off `steps`, and adds them to `name`.
fn take_subscripts<'s>(
    name: &mut String,
    steps: &mut &'s [Step],
    order: Order,
    rank: usize,
) -> Result<Vec<&'s Subscript>> {
    let mut subscripts = Vec::new();
    while let [Step::Subscript(subscript, written), rest @ ..] = *steps {
        if order == Order::RowMajor && subscripts.len() == rank {
            break;
        }
        match written.filter(|&written| written != order) {
            Some(Order::RowMajor) => refuse!("`{name}` is a Fortran array, so its sections are `{name}(first:last)`"),
            Some(Order::ColumnMajor) => {
                refuse!("`{name}` is a C array or pointer, so its sections are `{name}[first:length]`")
            }
            None => subscripts.push(subscript),
        }
        *steps = rest;
    }
    let texts: Vec<_> = subscripts.iter().map(ToString::to_string).collect();
    match (order, texts.len()) {
        (_, 0) => {}
        (Order::RowMajor, _) => *name += &format!("[{}]", texts.join("][")),
        (Order::ColumnMajor, given) if given == rank => *name += &format!("({})", texts.join(",")),
        (Order::ColumnMajor, given) => refuse!("`{name}` has rank {rank}, but the number of its subscripts is {given}"),
    }
    Ok(subscripts)
}

/// Refuses what is known to be wrong before the program runs.
fn check_bounds(axis: &Axis, subscript: &Subscript, Selection { skipped, count, step }: Selection) -> Result<()> {
    let wide = |value: Int| value.constant().map(i128::from);
    match (wide(skipped), wide(count), wide(step), axis.extent.and_then(wide)) {
        (_, Some(count @ ..=-1), ..) => refuse!("`{subscript}` has a length of {count}"),
        // A pointer may point into the middle of its array.
        (Some(..=-1), Some(1..), ..) if axis.extent.is_some() => refuse!("`{subscript}` starts before its dimension"),
        (Some(skipped), Some(count @ 1..), Some(step), Some(extent)) if skipped + (count - 1) * step >= extent => {
            refuse!("`{subscript}` reaches past its dimension, which has {extent} elements")
        }
        _ => Ok(()),
    }
}
