//! Allocatables, pointers and assumed-shape arrays, which Flang sends as a group of items around a descriptor.
//!
//! | Variable | Flang 22 | Flang 23, where an item that attaches stands apart |
//! |---|---|---|
//! | On its own | A span, an empty item, all but the first word, that word, the data | A span, the descriptor, the data |
//! | A component | The descriptor, its first word, the data | The descriptor, the data |
//! | Assumed-shape, in `use_device_addr` | The descriptor | As on its own |
//!
//! Flang computes the data's place from the declared type. The descriptor has the real length of an element.

use ferry_model::{ConstructKind, DecodeError, HostAddr, HostRange, Item, MapFlags, Name, Role};

use crate::flags::MapType;
use crate::item::RawItem;

/// `CFI_VERSION` before and since Flang 19.
const VERSIONS: [i32; 2] = [20180515, 20240719];
const MAX_RANK: u8 = 15;
/// `CFI_type_char`, `CFI_type_char16_t` and `CFI_type_char32_t`, with the bytes of a character.
const CHARACTERS: [(i8, usize); 3] = [(40, 1), (43, 2), (44, 4)];
const DERIVED: i8 = 42;
const WORD: usize = size_of::<HostAddr>();

/// The start of `CFI_cdesc_t`. The dimensions follow.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    data: HostAddr,
    element: usize,
    version: i32,
    rank: u8,
    kind: i8,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Dimension {
    lower: i64,
    extent: i64,
    stride: i64,
}

/// A descriptor that the program has handed over.
#[derive(Clone, Copy)]
pub struct Descriptor {
    range: HostRange,
    header: Header,
}

impl Descriptor {
    /// # Safety
    /// `range` must be readable, if it is not near null.
    unsafe fn read(range: HostRange) -> Option<Self> {
        let has_header = range.begin.is_readable() && (size_of::<Header>()..1 << 12).contains(&range.len());
        // SAFETY: the header lies in the range.
        let header = has_header.then(|| unsafe { range.begin.as_ptr::<Header>().read_unaligned() })?;
        let len = size_of::<Header>() + usize::from(header.rank) * size_of::<Dimension>();
        (VERSIONS.contains(&header.version) && header.rank <= MAX_RANK && len <= range.len())
            .then_some(Self { range, header })
    }

    /// The number of elements, if they are contiguous.
    fn elements(&self) -> Option<usize> {
        let first = (self.range.begin + size_of::<Header>()).as_ptr::<Dimension>();
        (0..self.header.rank.into()).try_fold(1_usize, |count, index| {
            // SAFETY: `read` has found the dimensions to lie in the range.
            let Dimension { extent, stride, .. } = unsafe { first.add(index).read_unaligned() };
            let is_contiguous = extent == 1 || Some(stride as usize) == count.checked_mul(self.header.element);
            count.checked_mul(usize::try_from(extent).ok().filter(|_| is_contiguous)?)
        })
    }

    /// Where the length of an element is kept, and that length.
    pub fn element_word(&self) -> (HostAddr, usize) {
        (self.range.begin + WORD, self.header.element)
    }

    /// The bytes that an item of this descriptor means, which Flang has sent as `sent`.
    fn true_range(&self, sent: HostRange, name: Name, is_implicit: bool) -> Result<HostRange, DecodeError> {
        let Header { data, element, kind, rank, .. } = self.header;
        let Some(count) = self.elements().filter(|&count| count != 0 && element != 0 && !data.is_null()) else {
            return Ok(sent);
        };
        let (whole, offset) = (HostRange::new(data, count * element), sent.begin.0.wrapping_sub(data.0));
        if sent == whole || sent.is_empty() || !whole.covers(sent) {
            return Ok(sent);
        }
        let text = name.expression().filter(|_| !is_implicit);
        let subscripts = text.as_deref().and_then(|text| text.strip_suffix(')')?.rsplit_once('(')).map(|it| it.1);
        let fits_elements = sent.len().is_multiple_of(element) && offset.is_multiple_of(element);
        // A variable from another file's module comes without a name.
        let is_whole = subscripts.is_none() && (text.is_some() || is_implicit || !fits_elements);
        if is_whole && offset == 0 && sent.len().is_multiple_of(count) {
            return Ok(whole);
        }
        let character = CHARACTERS.iter().find(|known| known.0 == kind).map(|known| known.1);
        if rank == 0 || character.is_none() && kind != DERIVED {
            return Ok(sent);
        }
        let named = subscripts.and_then(literal_count).filter(|&count| sent.len().is_multiple_of(count));
        // A string's place is always counted in characters, and its size only if its length is deferred.
        let declared = match named {
            Some(count) => sent.len() / count,
            None if fits_elements || character.is_some() && sent.len().is_multiple_of(element) => element,
            None => character.ok_or_else(|| DecodeError {
                what: format!(
                    "cannot map {}: Flang does not send where a section of a polymorphic array lies",
                    text.as_deref().unwrap_or("an array")
                ),
                help: "map the whole array, or a pointer that is associated with the section",
            })?,
        };
        let first = offset / character.unwrap_or(declared);
        Ok(HostRange::new(data + first * element, sent.len() / declared * element))
    }

    /// What `use_device_addr` gives the program: a descriptor that the host can read, of the data on the device.
    pub fn stand_in(&self, data: u64) -> HostAddr {
        // SAFETY: the range is readable, and is copied into a block of its length that is aligned for words.
        unsafe {
            let copy = std::alloc::alloc(self.layout());
            assert!(!copy.is_null(), "out of memory");
            copy.copy_from_nonoverlapping(self.range.begin.as_ptr(), self.range.len());
            copy.cast::<u64>().write(data);
            HostAddr::of(copy)
        }
    }

    /// # Safety
    /// `answer` must be this descriptor's address, or a stand-in for it that is not used any more.
    pub unsafe fn free_stand_in(&self, answer: HostAddr) {
        if answer != self.range.begin {
            // SAFETY: the caller's promise.
            unsafe { std::alloc::dealloc(answer.as_ptr(), self.layout()) };
        }
    }

    fn layout(&self) -> std::alloc::Layout {
        std::alloc::Layout::from_size_align(self.range.len(), WORD).expect("a descriptor is short")
    }
}

/// The number of elements of `2:5` or `3,1:4`.
fn literal_count(subscripts: &str) -> Option<usize> {
    subscripts.split(',').try_fold(1_usize, |count, subscript| {
        let (lower, upper) = subscript.split_once(':').unwrap_or((subscript, subscript));
        let [lower, upper] = [lower, upper].map(|bound| bound.trim().parse::<i32>().ok().map(i64::from));
        count.checked_mul(usize::try_from(upper? - lower? + 1).ok().filter(|&extent| extent != 0)?)
    })
}

/// The items of one variable that has a descriptor.
#[derive(Clone, Copy)]
pub struct Group {
    pub first: usize,
    /// The data, or a lone descriptor.
    pub last: RawItem,
    pub descriptor: Descriptor,
    /// Whether the group starts with its own span, so that no other item depends on it.
    pub is_whole: bool,
    name: Name,
}

impl Group {
    /// The group that starts with the item `first`.
    ///
    /// # Safety
    /// `item` must give a compiler's items, whose call has not returned.
    #[inline]
    pub unsafe fn at(first: usize, item: impl Fn(usize) -> Option<RawItem>) -> Option<Self> {
        let head = item(first)
            .filter(|head| head.size > 0 && !head.flags.intersects(MapType::PTR_AND_OBJ | MapType::LITERAL))?;
        let is_word = |it: RawItem| (it.begin, it.size) == (head.begin, WORD as i64);
        let ends_at = |last: usize| {
            let data = item(last).filter(|data| data.flags.contains(MapType::PTR_AND_OBJ))?;
            is_word(item(last - 1)?).then_some(data)
        };
        let data_at = |last: usize| {
            let others = MapType::MEMBER_OF | MapType::ATTACH | MapType::PRIVATE | MapType::TARGET_PARAM;
            let is_apart = |data: &RawItem| !HostRange::new(head.begin, head.size as usize).holds(data.begin);
            item(last).filter(|data| !data.flags.intersects(others) && data.base == head.begin && is_apart(data))
        };
        let (last, is_whole) = if head.flags == MapType::TO | MapType::ALWAYS | MapType::RETURN_PARAM {
            (head, true)
        } else if head.flags.parent().is_some() {
            (ends_at(first + 2).or_else(|| data_at(first + 1))?, false)
        } else {
            let next = item(first + 1).filter(|next| next.begin == head.begin && next.flags.parent() == Some(first))?;
            let since_23 = || data_at(first + 2).filter(|_| next.name.bytes() == head.name.bytes());
            (ends_at(first + 4).filter(|_| next.size == 0).or_else(since_23)?, true)
        };
        // Which of the items ask for the address depends on the version, and on whether the directive also maps.
        let flags = (first..last.index as usize).filter_map(&item).fold(MapType::empty(), |all, it| all | it.flags);
        let asks = if is_whole { flags & MapType::RETURN_PARAM } else { MapType::empty() };
        let last = RawItem { flags: last.flags | asks, ..last };
        // SAFETY: the compiled code has just read the first word through this item, or asks for it to be copied.
        let descriptor = unsafe { Descriptor::read(HostRange::new(head.begin, head.size as usize)) }?;
        Some(Self { first, last, descriptor, is_whole, name: head.name })
    }

    pub fn wants_address(&self) -> bool {
        self.is_whole && self.last.flags.contains(MapType::RETURN_PARAM)
    }

    /// The items whose base is the descriptor, and is replaced by the answer to `use_device_addr`. Flang 23's data keeps
    /// its own, by which the group is known again at the construct's end.
    pub fn answered(&self) -> std::ops::Range<usize> {
        let last = self.last.index as usize;
        self.first..last + usize::from(last == self.first || self.last.flags.contains(MapType::PTR_AND_OBJ))
    }

    pub fn address(&self) -> HostAddr {
        self.descriptor.range.begin
    }

    /// The last item, at its true place.
    pub fn data(&self) -> Result<RawItem, DecodeError> {
        let Self { last, descriptor, name, .. } = *self;
        if last.index as usize == self.first {
            let data = descriptor.header.data;
            return Ok(RawItem { base: data, begin: data, size: 0, flags: MapType::RETURN_PARAM, ..last });
        }
        let Ok(len) = usize::try_from(last.size) else { return Ok(last) };
        let range =
            descriptor.true_range(HostRange::new(last.begin, len), name, last.flags.contains(MapType::IMPLICIT))?;
        // Flang 23 gives the descriptor as the base, which would stretch the mapping over all that lies between.
        let data = descriptor.header.data;
        let base = if last.flags.contains(MapType::PTR_AND_OBJ) || !data.is_readable() { last.base } else { data };
        Ok(RawItem { base, begin: range.begin, size: range.len() as i64, ..last })
    }

    /// The data without its descriptor. On entry, the descriptor is attached if something else has mapped it.
    pub fn without_descriptor(&self, kind: ConstructKind) -> Result<impl Iterator<Item = Item>, DecodeError> {
        let raw = self.data()?;
        // At the end of `target data`, `move_alloc` may have emptied the descriptor.
        let base = if kind == ConstructKind::Enter { self.descriptor.header.data } else { raw.begin };
        let flags = (raw.flags - MapType::MEMBER_OF).decode();
        let range = HostRange::new(raw.begin, raw.size.max(0) as usize);
        let data = Item { index: raw.index, base, name: self.name, ..Item::new(range, flags) };
        let (slot, len) = (self.address(), self.descriptor.range.len());
        let attach = Item { role: Role::Attach, flags: MapFlags::ATTACH | MapFlags::ALWAYS, slot, len, ..data };
        let attaches = kind == ConstructKind::Enter && !range.is_empty();
        // An array that is not allocated has nothing to map, and its own descriptor will do on the device.
        Ok([data].into_iter().chain(attaches.then_some(attach)).filter(move |_| base.is_readable()))
    }
}
