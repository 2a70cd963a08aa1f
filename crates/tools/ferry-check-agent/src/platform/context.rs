//! The registers of the code that a signal has interrupted.

use std::ffi::c_int;
use std::sync::OnceLock;

use libc::{REG_R8, REG_R9, REG_R10, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};

use super::keys;

const TRAP_FLAG: usize = 1 << 8;
const DIRECTION_FLAG: usize = 1 << 10;

/// Parts of the XSAVE area.
const VECTORS: u32 = 1;
const UPPER_VECTORS: u32 = 2;
const MASK_REGISTERS: u32 = 5;
const WIDE_VECTORS: u32 = 6;
const HIGH_VECTORS: u32 = 7;
const KEY_REGISTER: u32 = 9;
/// Where the area says which parts are not in their initial state.
const PARTS_IN_USE: usize = 512;
const VECTORS_OFFSET: usize = 160;

#[repr(transparent)]
pub struct Context(libc::ucontext_t);

/// `cpuid` is slow in a virtual machine.
fn offset_of(part: u32) -> usize {
    static OFFSETS: OnceLock<[usize; 10]> = OnceLock::new();
    let offset = |part| std::arch::x86_64::__cpuid_count(0xd, part as u32).ebx as usize;
    OFFSETS.get_or_init(|| std::array::from_fn(offset))[part as usize]
}

/// Does once, outside any handler, what handlers would otherwise race to do.
pub fn prepare() {
    offset_of(KEY_REGISTER);
}

fn general_register(number: usize) -> c_int {
    let low = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    low.get(number).copied().unwrap_or_else(|| REG_R8 + number as c_int - 8)
}

impl Context {
    pub fn get(&self, register: c_int) -> usize {
        self.0.uc_mcontext.gregs[register as usize] as usize
    }

    pub fn set(&mut self, register: c_int, value: usize) {
        // SAFETY: the place is this context's. The unwinder reads it too, which the compiler cannot see.
        unsafe { (&raw mut self.0.uc_mcontext.gregs[register as usize]).write_volatile(value as i64) };
    }

    /// A general register, by its number in instructions.
    pub fn general(&self, number: usize) -> usize {
        self.get(general_register(number))
    }

    pub fn code(&self) -> usize {
        self.get(REG_RIP)
    }

    pub fn system_call_arguments(&self) -> [usize; 6] {
        [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9].map(|register| self.get(register))
    }

    pub fn faulted_on_write(&self) -> bool {
        self.get(libc::REG_ERR) & 0b10 != 0
    }

    pub fn copies_downwards(&self) -> bool {
        self.get(libc::REG_EFL) & DIRECTION_FLAG != 0
    }

    /// Whether `SIGTRAP` follows the next instruction.
    pub fn set_stepping(&mut self, stepping: bool) {
        self.set(libc::REG_EFL, self.get(libc::REG_EFL) & !TRAP_FLAG | if stepping { TRAP_FLAG } else { 0 });
    }

    /// The blocked signals, as the kernel counts them.
    pub fn blocked(&mut self) -> &mut u64 {
        // SAFETY: a signal set starts with that word.
        unsafe { &mut *(&raw mut self.0.uc_sigmask).cast() }
    }

    /// The thread's stack for handlers, once this handler has returned.
    pub fn set_handler_stack(&mut self, stack: libc::stack_t) {
        self.0.uc_stack = stack;
    }

    fn extended<T>(&self, offset: usize) -> *mut T {
        self.0.uc_mcontext.fpregs.cast::<u8>().wrapping_add(offset).cast()
    }

    /// The processor must have the part.
    fn saved<T: Default + Copy>(&self, part: u32, offset: usize) -> T {
        let start = if part == VECTORS { VECTORS_OFFSET } else { offset_of(part) };
        // SAFETY: the kernel has saved every part that the processor has, unless it is all zeroes.
        unsafe {
            if *self.extended::<u64>(PARTS_IN_USE) & 1 << part == 0 {
                T::default()
            } else {
                *self.extended(start + offset)
            }
        }
    }

    pub fn mask_register(&self, number: usize) -> u64 {
        self.saved(MASK_REGISTERS, 8 * number)
    }

    /// A byte of a vector register. The processor must have it.
    pub fn vector_byte(&self, number: usize, byte: usize) -> u8 {
        match (number, byte) {
            (16.., _) => self.saved(HIGH_VECTORS, 64 * (number - 16) + byte),
            (_, ..16) => self.saved(VECTORS, 16 * number + byte),
            (_, 16..32) => self.saved(UPPER_VECTORS, 16 * number + byte - 16),
            (_, 32..) => self.saved(WIDE_VECTORS, 32 * number + byte - 32),
        }
    }

    /// Whether the interrupted code goes on with access to the pages that carry the key.
    pub fn set_key_open(&mut self, open: bool) {
        let Some(key) = keys::key() else { return };
        let register = keys::with_access(self.saved(KEY_REGISTER, 0), key, open);
        // SAFETY: there is a key, so the kernel has saved that register, and it loads it again from here.
        unsafe {
            *self.extended(offset_of(KEY_REGISTER)) = register;
            *self.extended::<u64>(PARTS_IN_USE) |= 1 << KEY_REGISTER;
        }
    }
}
