//! Turns a construct's variables and clauses into the list of items that the runtime is given.
//!
//! The items of one variable stay together, and the first is the kernel's argument. When several parts of a variable are
//! mapped, an item that spans them comes first, so that they keep their distances on the device. For
//! `map(to: s.a, s.p[0:n])` on a `target`:
//!
//! | ABI | items |
//! |---|---|
//! | classic | the span, `s.a`, and `s.p[0:n]` with `PTR_AND_OBJ`, both as members |
//! | current | the span, `s.a` and `s.p` as members, `s.p[0:n]`, and an `ATTACH` item |
//!
//! An allocatable's descriptor is mapped `to`, and its data is attached with `PTR_AND_OBJ` in either ABI.

use std::collections::HashSet;

use ferry_abi::MapType;

use super::ir::{Address, Int};
use super::place::{Frame, Holder, Place, Repeat};
use super::uses::{Clause, Use, uses};
use crate::error::{Marked, Result, refuse};
use crate::types::{End, POINTER_SIZE, Shape};
use crate::{Abi, Construct, Directive, Item, Map, Motion, Type};

/// `MEMBER_OF` has 16 bits.
const MAX_ROWS: usize = u16::MAX as usize - 1;

/// A dimension that changes nothing. LLVM's runtime copies the wrong bytes when a dimension exactly fills the stride of
/// the next slower one, and with this between them none does.
const SEPARATOR: Repeat = Repeat { count: Int::ONE, stride: Int::Constant(-1) };

/// One position in the argument arrays.
#[derive(Clone)]
pub struct Row {
    pub name: String,
    pub base: Address,
    pub begin: Address,
    pub size: Int,
    pub flags: MapType,
}

#[derive(Default)]
pub struct List {
    pub rows: Vec<Row>,
    /// For `use_device_ptr`: a row, and the pointer that takes its answer.
    pub answers: Vec<(usize, Address)>,
    /// The rows of those pointers that have no section to map.
    pub lookups: Vec<Row>,
}

/// A piece of a variable's own storage.
struct Part {
    name: String,
    offset: Int,
    size: Int,
    flags: MapType,
}

struct Lister<'f, 'a> {
    frame: &'f mut Frame<'a>,
    directive: Directive,
    abi: Abi,
    list: List,
}

pub fn list<'a>(frame: &mut Frame<'a>, construct: &'a Construct, abi: Abi) -> Result<List> {
    let uses = uses(frame, construct)?;
    let mut lister = Lister { frame, directive: construct.directive, abi, list: List::default() };
    for (name, used) in uses {
        let first = lister.list.rows.len();
        name.then(|name| lister.variable(name, &used))?;
        if used.is_argument {
            lister.list.rows[first].flags |= MapType::TARGET_PARAM;
        }
        check_count(lister.list.rows.len())?;
    }
    Ok(lister.list)
}

fn check_count(items: usize) -> Result<()> {
    if items > MAX_ROWS {
        refuse!("a construct can have at most {MAX_ROWS} items");
    }
    Ok(())
}

impl<'a> Lister<'_, 'a> {
    fn variable(&mut self, name: &str, used: &Use<'_>) -> Result<()> {
        let (address, ty) = self.frame.variable(name)?;
        match used.clause {
            Some((Clause::UseDevicePtr, at)) => at.then(|_| self.device_pointer(name, &address, ty, used)),
            Some((_, at)) if !used.is_argument => at.then(|_| refuse!("`{name}` is not among the kernel's arguments")),
            Some((clause, at)) => at.then(|_| {
                if clause == Clause::IsDevicePtr {
                    need_pointer(name, ty)?;
                }
                self.private(name, MapType::empty())
            }),
            None if used.maps.is_empty() => self.implicit(name, address, ty),
            None => self.mapped(name, &used.maps),
        }
    }

    fn push(&mut self, name: &str, base: &Address, offset: Int, size: Int, flags: MapType) {
        let begin = self.frame.body.offset(base, offset);
        self.list.rows.push(Row { name: name.into(), base: base.clone(), begin, size, flags });
    }

    fn implicit(&mut self, name: &str, address: Address, ty: &Type) -> Result<()> {
        let pointee = match ty.shape() {
            Shape::Scalar(_) => return self.private(name, MapType::IMPLICIT),
            Shape::Pointer(_) => self.frame.body.load_pointer(&address),
            Shape::Array(array) if array.dimensions.iter().any(|it| matches!(it.end, End::Open)) => address,
            _ => {
                let map = Map { modifiers: MapType::IMPLICIT, ..Map::new(Motion::ToFrom, Item::new(name)) };
                return self.mapped(name, &[&Marked::nowhere(map)]);
            }
        };
        self.push(name, &pointee, Int::ZERO, Int::ZERO, MapType::IMPLICIT);
        Ok(())
    }

    fn private(&mut self, name: &str, flags: MapType) -> Result<()> {
        let (address, ty) = self.frame.variable(name)?;
        let value = match ty.shape() {
            _ if ty.has_allocatables() => refuse!("an allocatable cannot be firstprivate; map `{name}` with `to`"),
            Shape::Pointer(_) => self.frame.body.load_pointer(&address),
            Shape::Scalar(scalar) => {
                let bits = self.frame.body.load_int(&address, scalar.size(), false);
                self.frame.body.value(format!("inttoptr i64 {bits} to ptr")).into()
            }
            _ => {
                let size = self.frame.place(&Item::new(name))?.size;
                self.push(name, &address, Int::ZERO, size, MapType::PRIVATE | MapType::TO);
                return Ok(());
            }
        };
        self.push(name, &value, Int::ZERO, Int::Constant(ty.size()?), flags | MapType::LITERAL);
        Ok(())
    }

    fn device_pointer(&mut self, name: &str, address: &Address, ty: &Type, used: &Use<'_>) -> Result<()> {
        need_pointer(name, ty)?;
        if !self.frame.parameters.contains_key(name) || used.maps.iter().any(|map| map.value.item.steps.is_empty()) {
            refuse!("`use_device_ptr` overwrites `{name}`, so that pointer cannot be a global or be mapped itself");
        }
        let row = self.list.rows.len();
        if used.maps.is_empty() {
            let value = self.frame.body.load_pointer(address);
            self.push(name, &value, Int::ZERO, Int::ZERO, MapType::RETURN_PARAM);
            self.list.lookups.push(self.list.rows[row].clone());
        } else {
            self.mapped(name, &used.maps)?;
            self.list.rows[row].flags |= MapType::RETURN_PARAM;
        }
        self.list.answers.push((row, address.clone()));
        Ok(())
    }

    fn mapped(&mut self, name: &str, maps: &[&Marked<Map>]) -> Result<()> {
        let places = self.places(maps)?;
        if self.directive == Directive::Update {
            places.iter().for_each(|(place, flags)| self.update(place, *flags));
            return Ok(());
        }
        let (variable, _) = self.frame.variable(name)?;
        let is_global = !self.frame.parameters.contains_key(name);
        let parts = self.parts(name, &places, is_global)?;
        let parent = self.own_storage(name, &variable, &parts, &places)?;
        for (place, flags) in &places {
            let Some(holder) = &place.holder else { continue };
            let slot = self.frame.body.offset(&variable, holder.offset);
            let begin = self.frame.body.offset(&place.base, place.offset);
            let row = |base: &Address, size, flags| Row {
                name: place.name.clone(),
                base: base.clone(),
                begin: begin.clone(),
                size,
                flags,
            };
            let uses_attach = self.abi == Abi::Current && !holder.is_descriptor;
            match parent {
                Some(parent) if !uses_attach => {
                    self.list.rows.push(row(&slot, place.size, *flags | MapType::PTR_AND_OBJ | parent))
                }
                None if !uses_attach && is_global => {
                    self.list.rows.push(row(&slot, place.size, *flags | MapType::PTR_AND_OBJ))
                }
                _ => self.list.rows.push(row(&place.base, place.size, *flags)),
            }
            if uses_attach && self.directive != Directive::ExitData {
                self.list.rows.push(row(&slot, Int::Constant(POINTER_SIZE), MapType::ATTACH));
            }
        }
        Ok(())
    }

    /// The places of one variable's items. A struct that is named whole brings the allocatables in it.
    fn places(&mut self, maps: &[&Marked<Map>]) -> Result<Vec<(Place<'a>, MapType)>> {
        let (mut places, mut names, mut arrays, mut structs) = (Vec::new(), HashSet::new(), HashSet::new(), Vec::new());
        for map in maps {
            let place = map.then(|map| {
                let place = self.frame.place(&map.item)?;
                let name = &place.name;
                let array = place.holder.as_ref().map(|holder| holder.name.clone());
                let is_another = (array.is_some() || !place.nested) && !arrays.insert(array);
                if !names.insert(name.clone()) {
                    refuse!("`{name}` is named twice; to copy it both ways, write `tofrom`");
                }
                if is_another && self.directive != Directive::Update {
                    refuse!("`{name}` is a second section of its array; map one that covers both");
                }
                if !place.repeats.is_empty() && self.directive != Directive::Update {
                    refuse!(
                        "`{name}` may have gaps, which only an update allows; a dimension that is taken whole must be \
                         written as `:`, or just as it was declared"
                    );
                }
                Ok(place)
            })?;
            structs.extend(place.whole.map(|ty| (map.value.item.clone(), ty, map.value.flags())));
            places.push((place, map.value.flags()));
        }
        let mut next = 0;
        while let Some((item, ty, flags)) = structs.get(next).cloned() {
            next += 1;
            let Shape::Struct(members) = ty.shape() else { continue };
            for member in members.iter().filter(|member| member.ty.has_allocatables()) {
                let item = item.clone().member(&member.name);
                let place = self.frame.place(&item)?;
                match &place.holder {
                    None => structs.push((item, &member.ty, flags)),
                    Some(holder) if arrays.insert(Some(holder.name.clone())) => places.push((place, flags)),
                    Some(_) => {}
                }
                check_count(places.len().max(structs.len()))?;
            }
        }
        Ok(places)
    }

    /// What is to be mapped of the variable itself: the items in it, and the holders that its other items need.
    fn parts(&mut self, variable: &str, places: &[(Place<'a>, MapType)], is_global: bool) -> Result<Vec<Part>> {
        let inside = places.iter().filter(|(place, _)| place.holder.is_none());
        let mut parts: Vec<_> = inside
            .map(|(it, flags)| Part { name: it.name.clone(), offset: it.offset, size: it.size, flags: *flags })
            .collect();
        let leaves = self.directive == Directive::ExitData;
        for (place, flags) in places {
            let Some(Holder { name, offset, size, is_descriptor }) = place.holder.clone() else { continue };
            let nested = place.nested;
            let part = |offset, size, flags| Part { name: name.clone(), offset, size: Int::Constant(size), flags };
            if !is_descriptor {
                let is_covered = parts.iter().any(|part| part.name == variable || part.name == name);
                if nested && !is_covered && self.abi == Abi::Current && self.directive.launches() {
                    parts.push(part(offset, size, MapType::IMPLICIT | *flags & (MapType::TO | MapType::FROM)));
                }
                continue;
            }
            // Deleting a member's descriptor would take its whole struct along.
            let kept = MapType::IMPLICIT | MapType::PRESENT | if nested { MapType::empty() } else { MapType::DELETE };
            parts.push(part(offset, size, *flags & kept | if leaves { MapType::empty() } else { MapType::TO }));
            // Such a descriptor may have been mapped before its array got these bounds.
            if !leaves && (nested || is_global || flags.contains(MapType::ALWAYS)) {
                let bounds = self.frame.body.add(offset, Int::Constant(POINTER_SIZE))?;
                let flags = MapType::ALWAYS | MapType::TO | *flags & MapType::IMPLICIT;
                parts.push(part(bounds, size - POINTER_SIZE, flags));
            }
        }
        Ok(parts)
    }

    /// Lists the parts. Returns the `MEMBER_OF` field that refers to the first row, if there is one.
    fn own_storage(
        &mut self,
        name: &str,
        variable: &Address,
        parts: &[Part],
        places: &[(Place<'a>, MapType)],
    ) -> Result<Option<MapType>> {
        // The classic ABI maps a member pointer by spanning it.
        let spanned = places.iter().filter(|(place, _)| place.nested && self.abi == Abi::Classic);
        let holders =
            spanned.filter_map(|(place, _)| place.holder.as_ref()).map(|it| (it.offset, Int::Constant(it.size)));
        let extents: Vec<_> = parts.iter().map(|part| (part.offset, part.size)).chain(holders).collect();
        let Some(&(mut begin, _)) = extents.first() else { return Ok(None) };
        let parent = MapType::member_of(self.list.rows.len() as u16);
        if let [only] = parts
            && (only.name == name || extents.len() == 1)
        {
            self.push(&only.name, variable, only.offset, only.size, only.flags);
            return Ok(Some(parent));
        }
        let mut end = begin;
        for (offset, size) in extents {
            let part_end = self.frame.body.add(offset, size)?;
            (begin, end) = (self.frame.body.min(begin, offset), self.frame.body.max(end, part_end));
        }
        let size = self.frame.body.subtract(end, begin)?;
        let any = |flag| places.iter().fold(MapType::empty(), |all, (_, flags)| all | *flags & flag);
        self.push(name, variable, begin, size, any(MapType::PRESENT | MapType::IMPLICIT));
        parts.iter().for_each(|part| self.push(&part.name, variable, part.offset, part.size, part.flags | parent));
        Ok(Some(parent))
    }

    /// A section with gaps is sent as records of offset, count and stride, slowest first, and a last one for a run.
    /// Runtimes disagree on the unit of an offset, so all are 0 and the base is the first element.
    fn update(&mut self, place: &Place<'_>, flags: MapType) {
        if place.repeats.is_empty() {
            return self.push(&place.name, &place.base, place.offset, place.size, flags);
        }
        let dimensions = place.repeats.iter().rev().flat_map(|&Repeat { count, stride }| {
            // With a count of 1 and its true stride, a record could be taken for the last.
            let is_single = self.frame.body.value(format!("icmp eq i64 {count}, 1"));
            let stride = self.frame.body.int(format!("select i1 {is_single}, i64 -2, i64 {stride}"));
            [Repeat { count, stride }, SEPARATOR]
        });
        let records: Vec<_> = dimensions.chain([Repeat { count: Int::ONE, stride: place.size }]).collect();
        let words: Vec<_> = records
            .iter()
            .flat_map(|&Repeat { count, stride }| [Int::ZERO, count, stride])
            .map(|it| format!("i64 {it}"))
            .collect();
        let (base, begin) = (self.frame.body.offset(&place.base, place.offset), self.frame.body.array(&words));
        let (size, flags) = (Int::Constant(records.len() as i64), flags | MapType::NON_CONTIG);
        self.list.rows.push(Row { name: place.name.clone(), base, begin, size, flags });
    }
}

fn need_pointer(name: &str, ty: &Type) -> Result<()> {
    if !matches!(ty.shape(), Shape::Pointer(_)) {
        refuse!("this clause takes pointers, and `{name}` is none");
    }
    Ok(())
}
