//! A loaded image, and the copies of its functions. Each function's entry jumps to its copy, which is made on the
//! first call.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use ferry_check_wire::{LoadedImage, PAGE, Span};

use super::assembler::{Assembler, Memory};
use super::translate::{Environment, Placement, Reason, Site, Translator};
use crate::arena::Arena;
use crate::marks::{INVALID, OUTSIDE};
use crate::platform::{gate, memory, thread, unwind};
use crate::x86::instruction::Code;

const JUMP_LEN: usize = 5;
/// No copy is more than so many times as long as its function.
const GROWTH: usize = 128;
const MOST_ROOM: usize = 768 << 20;
/// How far the copies may lie from the image, and still reach all of it with a displacement.
const REACH: usize = 1 << 30;
const EXECUTABLE: i32 = memory::READ_WRITE | libc::PROT_EXEC;

pub struct Image {
    pub loaded: LoadedImage,
    /// The code as it was before the entries were changed.
    pristine: Vec<u8>,
    /// Where copies go, and the end of those so far.
    room: Span,
    used: usize,
    environment: Environment,
    pub sites: Vec<Site>,
    placements: BTreeMap<usize, Placement>,
}

impl Image {
    /// `None` if the system allows no generated code. No function of the image may be running.
    pub fn instrument(mut loaded: LoadedImage, hook: usize) -> Option<Self> {
        let code = loaded.code;
        for function in loaded.functions.iter_mut().filter(|function| function.is_empty()) {
            *function = unwind::function_extent(memory::pointer(function.begin));
        }
        loaded.functions.retain(|function| !function.is_empty() && code.covers(*function));
        loaded.functions.sort_by_key(|function| (function.begin, usize::MAX - function.end));
        loaded.functions.dedup_by(|later, earlier| later.begin < earlier.end);

        let room = reserve_near(code, (code.len() * GROWTH).min(MOST_ROOM).next_multiple_of(PAGE))?;
        let mut entries = Assembler::new(room.begin);
        let (hook, unreadable) = (entries.word(hook), entries.word(usize::from_ne_bytes([INVALID | OUTSIDE; 8])));
        let thread::Offsets { spills, is_adopted, caller } = thread::offsets();
        let environment = Environment { hook, unreadable, round: 0, spills, is_adopted, caller };
        let (mut sites, mut patches) = (Vec::new(), Vec::new());
        let limits = loaded.functions.iter().skip(1).map(|next| next.begin).chain([code.end]);
        for (function, _) in loaded.functions.iter().zip(limits).filter(|(it, limit)| limit - it.begin >= JUMP_LEN) {
            let word = entries.word(0);
            entries.set_word(word, entries.here());
            environment.call_hook(
                &mut entries,
                &mut sites,
                Site { reason: Reason::FirstCall, original: function.begin, word },
            );
            let mut patch = Assembler::new(function.begin);
            patch.jump_to(entries.here());
            patches.push((function.begin, patch.bytes));
            entries.jump_through(Memory::near(word));
        }

        // SAFETY: the code is mapped, and no thread runs it while its entries change.
        unsafe {
            let pristine = [memory::bytes(code), &[0xcc; 16]].concat();
            protect(code, EXECUTABLE).then_some(())?;
            memory::bytes_mut(Span::new(room.begin, entries.bytes.len())).copy_from_slice(&entries.bytes);
            patches
                .iter()
                .for_each(|(entry, jump)| memory::bytes_mut(Span::new(*entry, JUMP_LEN)).copy_from_slice(jump));
            protect(code, libc::PROT_READ | libc::PROT_EXEC);
            let used = entries.here();
            Some(Self { loaded, pristine, room, used, environment, sites, placements: BTreeMap::new() })
        }
    }

    pub fn pristine(&self) -> Code {
        Code { shift: memory::address_of(self.pristine.as_ptr()).wrapping_sub(self.loaded.code.begin) }
    }

    pub fn has_copied(&self, address: usize) -> bool {
        self.room.holds(address)
    }

    /// The instruction that an address in a copy stands for.
    pub fn placement(&self, address: usize) -> Option<Placement> {
        self.placements.range(..=address).next_back().map(|(_, it)| *it).filter(|_| self.has_copied(address))
    }

    /// Sends the calls of the function of a [`Reason::FirstCall`] to a copy. Says whether that is a checked one.
    pub fn translate(&mut self, site: Site, arena: Arena) -> bool {
        // SAFETY: the word is aligned, and lies in the room for as long as the image is loaded.
        let target = unsafe { AtomicUsize::from_ptr(memory::pointer(site.word)) };
        if target.load(Relaxed) != site.word + size_of::<usize>() {
            return true;
        }
        let functions = &self.loaded.functions;
        let function = functions[functions.partition_point(|function| function.begin < site.original)];
        let bytes = &self.pristine[function.offsets_from(self.loaded.code.begin)];
        let process = std::process::id();
        let mut translator = Translator {
            environment: Environment { round: memory::address_of(arena.round()), ..self.environment },
            // A fresh cache line, since other threads may be running the copy before it.
            code: Assembler::new(self.used.next_multiple_of(64)),
            sites: &mut self.sites,
            placements: &mut self.placements,
            new_writer: &|code| arena.add_writer(process, code),
        };
        let Some(entry) = translator.function(function.begin, bytes) else { return false };
        let copy = Span::new(self.used.next_multiple_of(64), translator.code.bytes.len());
        if !self.room.covers(copy) {
            return false;
        }
        // SAFETY: this part of the room is unused, and no thread gets there until the word is changed.
        unsafe { memory::bytes_mut(copy) }.copy_from_slice(&translator.code.bytes);
        self.used = copy.end;
        target.store(entry, Release);
        true
    }

    /// Puts the original code back, for the image's destructors.
    pub fn restore(self) {
        let code = self.loaded.code;
        // SAFETY: the image is still mapped, and none of its kernels runs any more.
        unsafe {
            if protect(code, EXECUTABLE) {
                memory::bytes_mut(code).copy_from_slice(&self.pristine[..code.len()]);
                memory::unmap(self.room);
            }
        }
    }
}

/// # Safety
/// The pages must keep every access that their users need.
unsafe fn protect(span: Span, access: i32) -> bool {
    let pages = span.whole_pages();
    // SAFETY: the pages keep the access that they need.
    unsafe { gate::call(libc::SYS_mprotect, &[pages.begin, pages.len(), access as usize]) == 0 }
}

fn reserve_near(code: Span, len: usize) -> Option<Span> {
    let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
    let pages = code.whole_pages();
    let distances = (0..REACH).step_by(1 << 20);
    let mut places = distances.flat_map(|distance| [pages.begin - distance - len, pages.end + distance]);
    // SAFETY: the mapping replaces nothing, and is nobody else's yet.
    unsafe {
        let room = Span::new(places.find_map(|begin| memory::map(Span::new(begin, len), kind, -1, 0))?, len);
        protect(room, EXECUTABLE).then_some(room)
    }
}
