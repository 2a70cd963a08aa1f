//! Decodes the entries of GCC's calls, each an address, a size and a kind, into the core's items.
//!
//! A region takes one word for each entry, so each entry of a region makes exactly one item that is an argument.
//!
//! gfortran lists an array as its data, its descriptor and the pointer in that. The descriptor is often a temporary on the
//! stack, and a mapping would outlive it. So only the data is mapped, and each region gets a private descriptor. One that
//! lies in mapped storage, as a component's or a `declare target` array's does, is attached too.

use std::hash::BuildHasher;

use ferry_model::{
    ConstructKind, DecodeError, Directive, HostAddr, HostRange, Item, Items, Location, MapFlags, Role, Signature,
};

use crate::device::Link;
use crate::program::Program;

// The low byte of a kind, as in GCC's `gomp-constants.h`. The two lowest bits of most are `to` and `from`.
const POINTER: u8 = 0x04;
const TO_PSET: u8 = 0x05;
const FORCE_PRESENT: u8 = 0x06;
const DELETE: u8 = 0x07;
const FORCE_DEVICEPTR: u8 = 0x08;
const DEVICE_RESIDENT: u8 = 0x09;
const LINK: u8 = 0x0a;
const IF_PRESENT: u8 = 0x0b;
const FIRSTPRIVATE: u8 = 0x0c;
const FIRSTPRIVATE_INT: u8 = 0x0d;
const USE_DEVICE_PTR: u8 = 0x0e;
const ZERO_LEN: u8 = 0x0f;
const USE_DEVICE_PTR_IF_PRESENT: u8 = 0x10;
const RELEASE: u8 = 0x17;
const STRUCT: u8 = 0x1c;
const ALWAYS_POINTER: u8 = 0x1d;
const POINTER_TO_ZERO_LEN: u8 = 0x1e;
const DELETE_ZERO_LEN: u8 = 0x1f;
const ATTACH: u8 = 0x50;
const DETACH: u8 = 0x51;
const ATTACH_ZERO_LEN: u8 = 0x52;
const STRUCT_UNORDERED: u8 = 0x5c;
const FORCE_DETACH: u8 = 0xd1;
const TO: u8 = 0x01;
const FORCE_TOFROM: u8 = 0x83;

const WORD: usize = size_of::<HostAddr>();
/// Where Linux puts the data of a position-independent program. No count or index is this large, and no real number.
const ADDRESSES: std::ops::Range<usize> = 1 << 44..1 << 47;

/// The arrays of one call.
#[derive(Clone, Copy)]
pub struct Entries {
    pub count: usize,
    pub addresses: *mut HostAddr,
    pub sizes: *const usize,
    pub kinds: *const u16,
}

#[derive(Clone, Copy)]
struct Entry {
    address: HostAddr,
    size: usize,
    kind: u8,
}

impl Entry {
    fn is_pointer(self) -> bool {
        matches!(self.kind, POINTER | ALWAYS_POINTER | POINTER_TO_ZERO_LEN)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Model {
    OpenMp,
    OpenAcc,
}

/// What a call stands for.
#[derive(Clone, Copy)]
pub struct Form {
    pub model: Model,
    pub kind: ConstructKind,
    /// Whether it is a region or one end of a data region, and not an `enter data` or `exit data`.
    pub is_structured: bool,
}

/// A decoded construct. An item's index is its place here.
pub struct Clauses {
    pub form: Form,
    pub items: Vec<Item>,
    pub location: Location,
    /// For each item whose device address the program wants, its index and its entry.
    pub answers: Vec<(u32, usize)>,
    entries: Vec<Entry>,
    /// Each descriptor's address and length, and each private pointer's address and argument.
    descriptors: Vec<(HostAddr, usize)>,
    privates: Vec<(HostAddr, usize)>,
    links: Vec<Link>,
    /// The bytes of the private items of a deferred construct.
    kept: Vec<Vec<u8>>,
}

impl Clauses {
    pub fn new(form: Form) -> Self {
        let (items, location, answers, entries, descriptors, privates, links, kept) = Default::default();
        Self { form, items, location, answers, entries, descriptors, privates, links, kept }
    }

    /// # Safety
    /// The entries must be those of a call by GCC of this form.
    pub unsafe fn decode_entries(&mut self, form: Form, call: Entries, program: &Program) -> Result<(), DecodeError> {
        (self.form, self.location) = (form, Location::default());
        self.items.clear();
        self.answers.clear();
        self.entries.clear();
        self.descriptors.clear();
        self.privates.clear();
        self.links.clear();
        // SAFETY: each array has `count` elements.
        self.entries.extend((0..call.count).map(|index| unsafe {
            let (address, size) = (*call.addresses.add(index), *call.sizes.add(index));
            Entry { address, size, kind: *call.kinds.add(index) as u8 }
        }));
        self.descriptors.extend(self.entries.iter().filter(|it| it.kind == TO_PSET).map(|it| (it.address, it.size)));
        self.descriptors.sort_unstable();

        let (mut index, mut members_end) = (0, 0);
        while let Some(&entry) = self.entries.get(index) {
            if matches!(entry.kind, STRUCT | STRUCT_UNORDERED) {
                members_end = index + 1 + entry.size;
                self.add_span(entry, index);
                index += 1;
            } else {
                // SAFETY: the entry is one of the call's.
                index += unsafe { self.add_entry(index, index < members_end, program) }?;
            }
        }
        if form.kind == ConstructKind::Target {
            (0..self.links.len()).for_each(|number| self.pass(HostAddr(self.links[number].to_word())));
            self.pass(HostAddr(self.links.len()));
        }
        self.items.iter_mut().for_each(|item| program.spare_constants(item));
        Ok(())
    }

    /// Adds the items of the entry at `index`, and says how many entries they stand for.
    ///
    /// # Safety
    /// The entries must be GCC's, so that those of pointers are readable.
    unsafe fn add_entry(&mut self, index: usize, is_member: bool, program: &Program) -> Result<usize, DecodeError> {
        let (entry, next) = (self.entries[index], self.entries.get(index + 1).copied());
        let Entry { address, size, kind } = entry;
        let (is_region, is_openacc) = (self.form.kind == ConstructKind::Target, self.form.model == Model::OpenAcc);
        let pointer = next.filter(|it| it.is_pointer());
        // SAFETY: these kinds are those of pointers.
        unsafe {
            match kind {
                FIRSTPRIVATE_INT => self.pass(address),
                // An absent optional argument, or an array that is not allocated.
                _ if address.is_null() => self.pass(address),
                FIRSTPRIVATE => return Ok(self.add_firstprivate(index, next)),
                FORCE_DEVICEPTR if size == WORD && pointer.is_none() && is_region => self.add_private(entry),
                FORCE_DEVICEPTR | LINK => self.pass(address),
                USE_DEVICE_PTR | USE_DEVICE_PTR_IF_PRESENT => {
                    self.answers.push((self.items.len() as u32, index));
                    let mut flags = MapFlags::USE_DEVICE;
                    flags.set(MapFlags::PRESENT, is_openacc && kind == USE_DEVICE_PTR);
                    self.push(Item::new(HostRange::new(address, 0), flags));
                }
                TO_PSET if !is_member && let Some(pointer) = pointer.filter(|it| it.address == address) => {
                    self.add_pointer(index, pointer, size, program);
                    self.pass(HostAddr::NULL);
                    return Ok(2);
                }
                POINTER | POINTER_TO_ZERO_LEN => self.add_pointer(index, entry, WORD, program),
                ALWAYS_POINTER | ATTACH | ATTACH_ZERO_LEN | DETACH | FORCE_DETACH => {
                    let found = self.descriptors.binary_search_by_key(&address, |it| it.0);
                    let len = found.map_or(WORD, |found| self.descriptors[found].1);
                    let mut flags = if kind == FORCE_DETACH { MapFlags::DELETE } else { MapFlags::empty() };
                    flags.set(MapFlags::COUNTED, kind != ALWAYS_POINTER && !is_region);
                    self.add_attachment(entry, len, flags);
                    self.look_up(address);
                }
                _ => {
                    self.add_section(entry, is_member, self.flags_of(kind)?);
                    // A pointer with no clause arrives as a scalar. If its target is present, the region must reach that.
                    if is_openacc && is_region && size == WORD && matches!(kind, TO | FORCE_TOFROM) {
                        let scalar = Entry { size: 0, ..entry };
                        if ADDRESSES.contains(&address.read_pointer().0) {
                            self.add_attachment(scalar, WORD, MapFlags::empty());
                        }
                    }
                }
            }
        }
        Ok(1)
    }

    fn flags_of(&self, kind: u8) -> Result<MapFlags, DecodeError> {
        let Form { model, kind: construct, is_structured } = self.form;
        let mut motion = MapFlags::empty();
        motion.set(MapFlags::TO, kind & 1 != 0);
        motion.set(MapFlags::FROM, kind & 2 != 0);
        Ok(match kind {
            // `if_present`
            0x00..=0x03 if construct == ConstructKind::Update && model == Model::OpenAcc => motion | MapFlags::OMITTED,
            0x00..=0x03 => motion,
            0x11..=0x13 => motion | MapFlags::ALWAYS,
            0x60..=0x63 => motion | MapFlags::IMPLICIT,
            0x95..=0x97 => motion | MapFlags::ALWAYS | MapFlags::PRESENT,
            // The forced kinds: an `update` without `if_present`, and an `exit data` with `finalize`.
            0x80..=0x83 => match construct {
                ConstructKind::Update => motion | MapFlags::PRESENT,
                ConstructKind::Exit if !is_structured => motion | MapFlags::DELETE,
                _ => motion,
            },
            TO_PSET if matches!(construct, ConstructKind::Update | ConstructKind::Exit) && model == Model::OpenAcc => {
                MapFlags::empty()
            }
            TO_PSET => MapFlags::TO,
            FORCE_PRESENT => MapFlags::PRESENT,
            DELETE | DELETE_ZERO_LEN if !is_structured => MapFlags::DELETE,
            DELETE | DELETE_ZERO_LEN | RELEASE | DEVICE_RESIDENT | IF_PRESENT | ZERO_LEN => MapFlags::empty(),
            _ => {
                let what = format!("the program passes the map kind {kind:#04x}, which this ferry does not know");
                return Err(DecodeError { what, help: "ferry runs what GCC 12 to 15 build; use a newer ferry" });
            }
        })
    }

    fn add_section(&mut self, Entry { address, size, kind }: Entry, is_member: bool, mut flags: MapFlags) {
        let len = if matches!(kind, ZERO_LEN | DELETE_ZERO_LEN | IF_PRESENT) { 0 } else { size };
        // An array of no elements is present wherever it is.
        if len == 0 && kind != ZERO_LEN {
            flags.remove(MapFlags::PRESENT);
        }
        // A descriptor that is mapped is a component, wherever GCC has put its entry.
        flags.set(MapFlags::MEMBER, is_member || kind == TO_PSET);
        let mut item = Item::new(HostRange::new(address, len), flags | self.count_and_argument());
        if (len as isize) < 0 {
            (item.role, item.len) = (Role::Negative, len);
        }
        self.push(item);
    }

    /// The size of a struct's entry is the number of its members, which follow it.
    fn add_span(&mut self, Entry { address, size, .. }: Entry, index: usize) {
        let members = self.entries.iter().skip(index + 1).take(size);
        let sized = members.clone().filter(|it| it.size != 0 && it.kind != ZERO_LEN);
        let ranges = sized.map(|it| HostRange::new(it.address, it.size));
        let span = ranges.reduce(|all, it| HostRange { begin: all.begin.min(it.begin), end: all.end.max(it.end) });
        let span = span.unwrap_or(HostRange::new(members.map(|it| it.address).next().unwrap_or(address), 0));
        if self.form.kind != ConstructKind::Update {
            self.push(Item { base: address, ..Item::new(span, self.count_and_argument()) });
        }
    }

    /// A pointer, or a descriptor of `len` bytes, that is not part of a mapped struct. The entry's size is a bias.
    ///
    /// # Safety
    /// The pointer must be readable.
    unsafe fn add_pointer(&mut self, index: usize, pointer: Entry, len: usize, program: &Program) {
        // SAFETY: it is readable.
        let (slot, base) = (pointer.address, unsafe { pointer.address.read_pointer() });
        let is_declared = program.variable_at(slot).is_some();
        if is_declared {
            crate::dropped::note_descriptor(slot);
        }
        match self.form {
            Form { kind: ConstructKind::Target, .. } if is_declared => self.look_up(slot),
            Form { kind: ConstructKind::Target, .. } => {
                // A dummy argument is a pointer to a descriptor, or to another pointer.
                if let Some(&(_, target)) = self.privates.last().filter(|&&(address, _)| address == base) {
                    self.links.push(Link { holder: index, offset: 0, target });
                }
                self.privates.push((slot, index));
                let item = Item::new(HostRange::new(base + pointer.size, len), MapFlags::ATTACH | MapFlags::ARGUMENT);
                self.push(Item { role: Role::PrivatePointer, base, slot, ..item });
            }
            // `target exit data` releases the descriptor by name, which takes a count from whatever holds it.
            Form { model: Model::OpenMp, kind: ConstructKind::Enter, is_structured: false } => {
                self.push(Item::new(HostRange::new(slot, 0), MapFlags::empty()));
            }
            _ => {}
        }
        // SAFETY: it is readable.
        unsafe { self.add_attachment(pointer, len, MapFlags::empty()) };
    }

    /// # Safety
    /// The pointer must be readable.
    unsafe fn add_attachment(&mut self, Entry { address: slot, size: bias, .. }: Entry, len: usize, flags: MapFlags) {
        let acts = match self.form.kind {
            ConstructKind::Target | ConstructKind::Enter => true,
            ConstructKind::Exit => flags.contains(MapFlags::COUNTED),
            ConstructKind::Update => false,
        };
        if !acts {
            return;
        }
        // SAFETY: it is readable.
        let base = unsafe { slot.read_pointer() };
        let item = Item::new(HostRange::new(base + bias, len), flags | MapFlags::ATTACH | MapFlags::ALWAYS);
        // With its base, a section is also found through a pointer that lies before it.
        if self.form.kind == ConstructKind::Enter
            && let Some(section) = self.items.last_mut().filter(|it| it.role == Role::Storage && it.begin == item.begin)
            && !base.is_null()
        {
            section.base = base;
        }
        self.push(Item { role: Role::Attach, base, slot, ..item });
    }

    /// The data of an array comes with an attachment to the word that holds the address of its private descriptor.
    fn add_firstprivate(&mut self, index: usize, next: Option<Entry>) -> usize {
        let entry = self.entries[index];
        self.add_private(entry);
        let Some(attachment) = next.filter(|it| it.kind == ATTACH) else { return 1 };
        // SAFETY: an attachment's entry is the address of a pointer.
        let descriptor = unsafe { attachment.address.read_pointer() };
        let is_holder = |it: &Entry| it.kind == FIRSTPRIVATE && it.address == descriptor;
        let Some(holder) = self.entries[..index].iter().rposition(is_holder) else { return 1 };
        self.links.push(Link { holder, offset: attachment.size, target: index });
        self.pass(HostAddr::NULL);
        2
    }

    fn add_private(&mut self, Entry { address, size, .. }: Entry) {
        let flags = MapFlags::PRIVATE | MapFlags::TO | MapFlags::ARGUMENT;
        self.push(Item { role: Role::Private, ..Item::new(HostRange::new(address, size), flags) });
    }

    /// Gives a region the device address of a byte, and changes no count.
    fn look_up(&mut self, address: HostAddr) {
        if self.form.kind == ConstructKind::Target {
            self.push(Item { role: Role::Mapped, ..Item::new(HostRange::new(address, 1), MapFlags::ARGUMENT) });
        }
    }

    /// Gives a region a word as it is.
    fn pass(&mut self, word: HostAddr) {
        if self.form.kind == ConstructKind::Target {
            self.push(Item { role: Role::Literal, base: word, ..Item::new(HostRange::default(), MapFlags::ARGUMENT) });
        }
    }

    fn count_and_argument(&self) -> MapFlags {
        let mut flags = MapFlags::empty();
        flags.set(MapFlags::HOLD, self.form.model == Model::OpenAcc && self.form.is_structured);
        flags.set(MapFlags::ARGUMENT, self.form.kind == ConstructKind::Target);
        flags
    }

    pub fn push(&mut self, item: Item) {
        self.items.push(Item { index: self.items.len() as u32, ..item });
    }

    /// Copies the private items, whose variables may change or go before a deferred region runs.
    ///
    /// # Safety
    /// The call that was decoded must not have returned.
    pub unsafe fn keep_privates(&mut self) {
        for item in self.items.iter_mut().filter(|item| matches!(item.role, Role::Private | Role::PrivatePointer)) {
            // The core aligns a private item as its source is aligned.
            let source = item.private_source();
            let align = 1_usize << (source.0 | 4096).trailing_zeros();
            let mut bytes = vec![0_u8; item.len + align];
            let copy = HostAddr(HostAddr::of(bytes.as_mut_ptr()).0.next_multiple_of(align));
            // SAFETY: the source is the program's variable, and the vector has room for it after the padding.
            unsafe { copy.as_ptr::<u8>().copy_from_nonoverlapping(source.as_ptr(), item.len) };
            match item.role {
                Role::Private => (item.base, item.begin) = (copy, copy),
                _ => item.slot = copy,
            }
            self.kept.push(bytes);
        }
    }

    /// Turns the start of a data region into its end.
    pub fn reverse(&mut self) {
        self.form.kind = ConstructKind::Exit;
        self.answers.clear();
        self.items.retain(|item| match item.role {
            Role::Attach => item.flags.contains(MapFlags::COUNTED),
            _ => !item.flags.contains(MapFlags::USE_DEVICE),
        });
        self.items.iter_mut().for_each(|item| item.flags.remove(MapFlags::PRESENT));
    }
}

/// All that tells an item from others, but for the value of a literal.
fn sign(item: &Item) -> [u64; 4] {
    let base = if item.role == Role::Literal { 0 } else { item.base.0 as u64 };
    let rest = u64::from(item.flags.bits()) << 48 | (item.role as u64) << 44 | item.len as u64;
    [base, item.begin.0 as u64, item.slot.0 as u64, rest]
}

// SAFETY: the items are those of a call that is under way, or of one whose data the program keeps until it has run. A
// signature has all of each item.
unsafe impl Directive for &Clauses {
    fn kind(&self) -> ConstructKind {
        self.form.kind
    }

    fn location(&self) -> Location {
        self.location
    }

    fn nowait(&self) -> bool {
        false
    }

    fn decode(&self, items: &mut Items) -> Result<(), DecodeError> {
        items.extend(self.items.iter().copied());
        Ok(())
    }

    fn key(&self) -> u64 {
        let mix = |key: u64, item: &Item| key.rotate_left(7) ^ item.begin.0 as u64 ^ u64::from(item.flags.bits());
        foldhash::quality::FixedState::default().hash_one(self.items.iter().fold(self.form.kind as u64, mix))
    }

    fn sign(&self, _: &Items, signature: &mut Signature) -> bool {
        signature.extend(self.items.iter().map(sign));
        self.items.iter().all(|item| item.len < 1 << 44)
    }

    fn matches(&self, signature: &Signature) -> bool {
        self.items.iter().map(sign).eq(signature.iter().copied()) && self.items.iter().all(|item| item.len < 1 << 44)
    }

    fn literal(&self, index: u32) -> u64 {
        self.items[index as usize].base.0 as u64
    }
}
