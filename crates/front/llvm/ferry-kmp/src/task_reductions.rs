//! `task_reduction` and `in_reduction`: each thread that runs a task of the group gets a copy of the variable, and the
//! end of the group adds them up.

use std::ffi::c_int;
use std::sync::OnceLock;

use ferry_libomp::Loc;
use ferry_teams::{Group, Thread};

crate::entries! {
    __kmpc_taskred_init, __kmpc_taskred_modifier_init, __kmpc_task_reduction_get_th_data, __kmpc_end_taskgroup,
    __kmpc_task_reduction_modifier_fini => __kmpc_end_taskgroup,
}

/// libomp's `kmp_taskred_input_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Item {
    /// What the copies are added to, and what an initializer knows as `omp_orig`, if that is another variable.
    shared: usize,
    original: usize,
    len: usize,
    initialize: Option<unsafe extern "C" fn(copy: usize, original: usize)>,
    destroy: Option<unsafe extern "C" fn(copy: usize)>,
    combine: unsafe extern "C" fn(shared: usize, copy: usize),
    flags: u32,
}

#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "compiled code uses the bytes")] std::cell::UnsafeCell<[u8; 64]>);

// SAFETY: a copy is written only by its own thread, and read only once all tasks of the group have finished.
unsafe impl Sync for CacheLine {}

struct Reduction {
    item: Item,
    /// By thread number.
    copies: Box<[OnceLock<Box<[CacheLine]>>]>,
}

impl Reduction {
    fn all_of(group: &Group) -> &[Self] {
        group.reductions.get().and_then(|all| all.downcast_ref::<Vec<Self>>()).map_or(&[], |all| all)
    }

    fn made_copies(&self) -> impl Iterator<Item = usize> {
        self.copies.iter().filter_map(OnceLock::get).map(|copy| copy.as_ptr().expose_provenance())
    }

    fn copy_of(&self, thread: u32) -> usize {
        let Item { shared, original, len, initialize, .. } = self.item;
        let copy = self.copies[thread as usize].get_or_init(|| {
            let copy: Box<[_]> =
                (0..len.div_ceil(size_of::<CacheLine>()).max(1)).map(|_| CacheLine([0; _].into())).collect();
            let original = if original == 0 { shared } else { original };
            // SAFETY: the compiler made the function for a variable of this length.
            initialize.inspect(|initialize| unsafe { initialize(copy.as_ptr().expose_provenance(), original) });
            copy
        });
        copy.as_ptr().expose_provenance()
    }
}

/// The result only has to come back to [`__kmpc_task_reduction_get_th_data`], which finds the group by itself.
unsafe extern "C" fn __kmpc_taskred_init(_: c_int, count: c_int, items: *const Item) -> usize {
    // SAFETY: compiled code passes `count` items.
    let items = unsafe { std::slice::from_raw_parts(items, count as usize) };
    Thread::with(|thread| {
        let threads = thread.team_size();
        let reduction = |&item: &Item| Reduction { item, copies: (0..threads).map(|_| OnceLock::new()).collect() };
        // A thread on its own can use the variable itself.
        if let Some(group) = thread.taskgroup().filter(|_| threads > 1) {
            _ = group.reductions.set(Box::new(items.iter().map(reduction).collect::<Vec<_>>()));
        }
    });
    1
}

/// `reduction(task, ...)`: each thread has a group of its own, for its own private variable.
unsafe extern "C" fn __kmpc_taskred_modifier_init(
    _: Loc,
    _: c_int,
    _is_loop: c_int,
    count: c_int,
    items: *const Item,
) -> usize {
    Thread::with(|thread| thread.begin_taskgroup());
    // SAFETY: compiled code passes `count` items.
    unsafe { __kmpc_taskred_init(0, count, items) }
}

/// `variable` is the shared one, or the copy that an enclosing task has.
extern "C" fn __kmpc_task_reduction_get_th_data(_: c_int, _group: usize, variable: usize) -> usize {
    Thread::with(|thread| {
        let group = thread.taskgroup();
        let mut reductions = group.iter().flat_map(|group| group.and_outer()).flat_map(Reduction::all_of);
        let found = reductions.find(|it| it.item.shared == variable || it.made_copies().any(|copy| copy == variable));
        found.map_or(variable, |reduction| reduction.copy_of(thread.number()))
    })
}

pub extern "C" fn __kmpc_end_taskgroup() {
    let Some(group) = Thread::with(|thread| thread.end_taskgroup()) else { return };
    for reduction @ Reduction { item, .. } in Reduction::all_of(&group) {
        for copy in reduction.made_copies() {
            // SAFETY: the compiler made the functions for this variable, and no task uses the copy any more.
            unsafe {
                (item.combine)(item.shared, copy);
                item.destroy.inspect(|destroy| destroy(copy));
            }
        }
    }
}
