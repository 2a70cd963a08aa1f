//! The memory of a task, laid out as compiled code expects it, and the records of its `depend` clauses.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ferry_libomp::{Dependence as Record, Task as Compiled, TaskEntry};
use ferry_teams::{Dependence, Task};

// libomp's flags of a task.
pub const TIED: c_int = 0x1;
pub const FINAL: c_int = 0x2;
pub const HAS_DESTRUCTORS: c_int = 0x8;
pub const DETACHABLE: c_int = 0x40;

/// What private variables may assume.
const ALIGN: usize = 64;

/// Lies just before the compiled code's part, which is followed by the addresses of the shared variables.
pub struct Header {
    storage: *mut [MaybeUninit<u8>],
    entry: TaskEntry,
    flags: c_int,
    len: usize,
    shared_len: usize,
    /// The engine's task, from its allocation until it is handed over.
    pub task: Option<Task>,
    pub is_running: bool,
    /// An untied task submits itself at each scheduling point and returns, to be entered again for its next part.
    pub has_more_parts: bool,
}

/// Owns a task's memory. Compiled code knows it by [`compiled`](Self::compiled).
pub struct Block(NonNull<Compiled>);

// SAFETY: a task is made to be run by any thread.
unsafe impl Send for Block {}

/// Stands in every block where libomp would keep the task's entry, which tells ferry's tasks from libomp's.
extern "C" fn marker(_: c_int, task: *mut Compiled) -> c_int {
    unreachable!("libomp was given ferry's task {task:p}")
}
static MARKER: TaskEntry = marker;

impl Block {
    pub fn new(flags: c_int, len: usize, shared_len: usize, entry: TaskEntry) -> Self {
        let len = len.max(size_of::<Compiled>()).next_multiple_of(16);
        let storage = Box::into_raw(Box::<[u8]>::new_uninit_slice(size_of::<Header>() + ALIGN + len + shared_len));
        let header =
            Header { storage, entry, flags, len, shared_len, task: None, is_running: false, has_more_parts: false };
        // SAFETY: the storage has room for the header, the padding, the task and its shared variables.
        unsafe {
            let unaligned = storage.cast::<u8>().add(size_of::<Header>());
            let compiled = unaligned.add(unaligned.align_offset(ALIGN));
            compiled.cast::<Header>().sub(1).write(header);
            let shared = if shared_len == 0 { std::ptr::null_mut() } else { compiled.add(len).cast() };
            compiled.cast::<Compiled>().write(Compiled::new(shared, MARKER));
            Self(NonNull::new_unchecked(compiled.cast()))
        }
    }

    /// A copy of all bytes, for a task of a `taskloop`.
    pub fn duplicate(&self) -> Self {
        // SAFETY: the new block has the lengths of this one, and its own address for the shared variables.
        unsafe {
            let Header { flags, len, shared_len, entry, .. } = *Self::header(self.compiled());
            let copy = Self::new(flags, len, shared_len, entry);
            let shared = (*copy.compiled()).shared;
            copy.compiled().cast::<u8>().copy_from_nonoverlapping(self.compiled().cast(), len + shared_len);
            (*copy.compiled()).shared = shared;
            copy
        }
    }

    pub fn compiled(&self) -> *mut Compiled {
        self.0.as_ptr()
    }

    /// Leaves the block to compiled code, which hands it back to [`reclaim`](Self::reclaim).
    pub fn lend(self) -> *mut Compiled {
        std::mem::ManuallyDrop::new(self).compiled()
    }

    /// # Safety
    /// `compiled` must be the result of [`lend`](Self::lend), and is reclaimed once.
    pub unsafe fn reclaim(compiled: *mut Compiled) -> Self {
        // SAFETY: `lend` never returns null.
        Self(unsafe { NonNull::new_unchecked(compiled) })
    }

    /// # Safety
    /// `compiled` must be a live task, of ferry's or of libomp's.
    pub unsafe fn is_ours(compiled: *mut Compiled) -> bool {
        // SAFETY: both kinds of task start with these fields.
        std::ptr::fn_addr_eq(unsafe { (*compiled).entry }, MARKER)
    }

    /// Valid for as long as the block of `compiled`.
    pub fn header(compiled: *mut Compiled) -> *mut Header {
        compiled.cast::<Header>().wrapping_sub(1)
    }

    pub fn is_final(&self) -> bool {
        // SAFETY: the block is live.
        unsafe { (*Self::header(self.compiled())).flags & FINAL != 0 }
    }

    /// Runs the task's code to its end, as the thread that libomp knows by the number `thread`.
    pub fn run(&self, thread: c_int) {
        let header = Self::header(self.compiled());
        // SAFETY: the block is live, and its creator has filled it before it was reclaimed.
        unsafe { ((*header).is_running, (*header).has_more_parts) = (true, true) };
        self.run_remaining_parts(thread);
    }

    pub fn run_remaining_parts(&self, thread: c_int) {
        let header = Self::header(self.compiled());
        // SAFETY: as in `run`; the entry is the one that the compiler gave for this block.
        unsafe {
            while std::mem::take(&mut (*header).has_more_parts) {
                ((*header).entry)(thread, self.compiled());
            }
        }
    }

    /// Destroys the private variables and frees the block.
    pub fn finish(self, thread: c_int) {
        // SAFETY: where its flags say so, compiled code has stored the function that destroys this block's variables.
        unsafe {
            let header = Self::header(self.compiled());
            if let Some(destroy) = (*self.compiled()).destructors.filter(|_| (*header).flags & HAS_DESTRUCTORS != 0) {
                destroy(thread, self.compiled());
            }
            drop(Box::from_raw(header.read().storage));
        }
    }
}

/// # Safety
/// `list` must hold `count` records, which must outlive the result.
pub unsafe fn records<'a>(count: c_int, list: *const Record) -> &'a [Record] {
    // SAFETY: a list that is not empty is not null.
    if count > 0 { unsafe { std::slice::from_raw_parts(list, count as usize) } } else { &[] }
}

pub fn dependences(records: &[Record]) -> impl Iterator<Item = Dependence> + Clone {
    records.iter().filter_map(|record| match *record {
        Record { flags: Record::ALL_MEMORY, .. } => Some(Dependence::AllMemory),
        Record { address: 0, .. } => None,
        Record { flags: Record::IN, address, .. } => Some(Dependence::In(address)),
        Record { flags: Record::INOUTSET, address, .. } => Some(Dependence::InOutSet(address)),
        Record { address, .. } => Some(Dependence::Out(address)),
    })
}
