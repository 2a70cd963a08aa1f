//! Redirects the calls that the program's executable and libraries make to libomp.
//!
//! Such a call goes through a slot of the caller's global offset table. The slot is pointed at a stub, which jumps to one
//! function inside a region and to another outside. Only jumps are added, so a callee still sees its real caller.
//!
//! An object that uses more of libomp than ferry serves, as one that GCC has compiled does, keeps all its parallelism in
//! libomp. To it, a region looks like the outside of any parallel region.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use ferry_sys::objects::{self, Import, LoadedObject};

use super::{Hook, Registers, hook};
use crate::{entry, is_unknown_construct};

/// Where one stub leads. Routes are never changed once a slot points to their stub.
#[repr(C)]
struct Route {
    inside: AtomicUsize,
    outside: AtomicUsize,
    /// The function that the slot was meant for, and what runs before it outside regions.
    original: AtomicUsize,
    hook: AtomicUsize,
}

/// Each function has at most two.
const ROUTE_COUNT: usize = 384;
const STUB_LEN: usize = 16;

static ROUTES: [Route; ROUTE_COUNT] = [const {
    Route {
        inside: AtomicUsize::new(0),
        outside: AtomicUsize::new(0),
        original: AtomicUsize::new(0),
        hook: AtomicUsize::new(0),
    }
}; _];
static ROUTES_USED: AtomicUsize = AtomicUsize::new(0);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);
static HAS_SEEN_ASYNC: AtomicBool = AtomicBool::new(false);

/// One stub for each route. Each puts the route's address in `r11`, which no call passes anything in.
#[unsafe(naked)]
extern "C" fn stubs() {
    std::arch::naked_asm!(
        ".set .Lferry_route, 0",
        ".rept {count}",
        "lea r11, [rip + {routes} + .Lferry_route]",
        ".byte 0xe9",
        ".long 2f - . - 4",
        ".skip 4, 0xcc",
        ".set .Lferry_route, .Lferry_route + {route_len}",
        ".endr",
        "2:",
        "push rax",
        "lea rax, [rip + ferry_current_thread@tlsdesc]",
        "call [rax + ferry_current_thread@tlscall]",
        "cmp qword ptr fs:[rax], 0",
        "pop rax",
        "jne 3f",
        "jmp [r11 + 8]",
        "3:",
        "jmp [r11]",
        count = const ROUTE_COUNT,
        routes = sym ROUTES,
        route_len = const size_of::<Route>(),
    )
}

/// Runs the hook of the route in `r11`, and goes on to the function that it chooses. No hooked function takes a
/// floating-point argument.
#[unsafe(naked)]
extern "C" fn through_hook() {
    unsafe extern "C" fn choose(registers: &Registers, route: &Route) -> usize {
        // SAFETY: a route leads here only if it has a hook, which is for the function that has been called.
        let replacement = unsafe { std::mem::transmute::<usize, Hook>(route.hook.load(Relaxed))(registers) };
        replacement.map_or(route.original.load(Relaxed), <*const ()>::expose_provenance)
    }
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
        "push \\register",
        ".cfi_adjust_cfa_offset 8",
        ".endr",
        "mov rdi, rsp",
        "mov rsi, r11",
        "call {choose}",
        "mov r11, rax",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
        "pop \\register",
        ".cfi_adjust_cfa_offset -8",
        ".endr",
        "jmp r11",
        ".cfi_endproc",
        choose = sym choose,
    )
}

fn stub_range() -> Range<usize> {
    let first = (stubs as *const ()).expose_provenance();
    first..first + ROUTE_COUNT * STUB_LEN
}

/// The stub that leads to `inside` in a region, and otherwise through `hook` to `original`.
fn stub(original: usize, inside: usize, hook: Option<Hook>) -> Option<usize> {
    let is_same = |route: &Route| route.original.load(Acquire) == original && route.inside.load(Relaxed) == inside;
    let index = ROUTES.iter().take(ROUTES_USED.load(Relaxed)).position(is_same).or_else(|| {
        let index = ROUTES_USED.fetch_add(1, Relaxed);
        let route = ROUTES.get(index)?;
        route.inside.store(inside, Relaxed);
        route.outside.store(hook.map_or(original, |_| (through_hook as *const ()).expose_provenance()), Relaxed);
        route.hook.store(hook.map_or(0, |hook| (hook as *const ()).expose_provenance()), Relaxed);
        route.original.store(original, Release);
        Some(index)
    })?;
    Some(stub_range().start + index * STUB_LEN)
}

/// Whether every call that waits for a task has been redirected.
pub fn is_complete() -> bool {
    ROUTES_USED.load(Relaxed) != 0 && !HAS_FAILED.load(Relaxed)
}

pub fn has_seen_async_routines() -> bool {
    HAS_SEEN_ASYNC.load(Relaxed)
}

/// What a name resolves to, found while no lock of the loader is held.
struct Definition {
    name: std::ffi::CString,
    address: usize,
    /// Whether every object finds this definition first.
    is_global: bool,
}

fn is_wanted(name: &[u8]) -> bool {
    [b"__kmpc_".as_slice(), b"omp", b"GOMP_", b"dlopen", b"dlclose"].iter().any(|prefix| name.starts_with(prefix))
}

/// Redirects every loaded object that has not been yet.
pub fn redirect_libraries() {
    let Some(libomp) = ferry_libomp::shared_library() else { return };
    let runtimes = [stub_range().start, libomp.code];
    let is_foreign =
        |object: &LoadedObject<'_>| object.is_executable() || !runtimes.iter().any(|&code| object.holds(code));
    let (mut present, mut names, mut executable) = (Vec::new(), Vec::new(), 0..0);
    objects::for_each(|object| {
        if object.is_executable() {
            executable = object.extent();
        }
        if is_foreign(object) {
            present.push(object.extent());
            names.extend(object.imports().filter(|it| is_wanted(it.name.to_bytes())).map(|it| it.name.to_owned()));
        }
    });
    names.sort();
    names.dedup();
    // Looking a name up also waits for any thread that is still relocating one of those objects.
    // SAFETY: null names the program itself, and nothing is loaded.
    let program = unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
    let define = |name: std::ffi::CString| {
        // SAFETY: both handles are live.
        let [global, own] = [program, libomp.handle].map(|scope| unsafe { libc::dlsym(scope, name.as_ptr()) }.addr());
        let address = if global == 0 { own } else { global };
        // An address in the executable may be only a jump through the very slot that is to be changed.
        (address != 0 && !executable.contains(&address)).then_some(Definition { name, address, is_global: global != 0 })
    };
    let is_async = |name: &[u8]| name.starts_with(b"omp_target_") && name.ends_with(b"_async");
    HAS_SEEN_ASYNC.fetch_or(names.iter().any(|name| is_async(name.to_bytes())), Relaxed);
    names.retain(|name| entry(name.to_bytes()).is_some() || hook(name.to_bytes()).is_some());
    let definitions: Vec<_> = names.into_iter().filter_map(define).collect();
    // Two threads must not change the protection of one page at once. The loader's lock on its list sees to that.
    objects::for_each(|object| {
        if present.contains(&object.extent()) {
            redirect(object, &definitions, libomp.file_name);
        }
    });
}

fn redirect(object: &LoadedObject<'_>, definitions: &[Definition], libomp_name: &CStr) {
    let imports: Vec<Import<'_>> = object.imports().filter(|import| is_wanted(import.name.to_bytes())).collect();
    let is_served = |name: &[u8]| !name.starts_with(b"GOMP_") && !is_unknown_construct(name);
    let joins_regions = imports.iter().all(|import| is_served(import.name.to_bytes()));
    let links_libomp = object.needed().any(|name| name == libomp_name);
    let stub_for = |import: &Import<'_>| {
        let Definition { address, is_global, .. } = *definitions.iter().find(|it| *it.name == *import.name)?;
        // A process may have several OpenMP runtimes. A slot that points into its own object has not been bound yet.
        let target = import.slot.load(Relaxed);
        if target != address && !(object.holds(target) && (is_global || links_libomp)) {
            return None;
        }
        let (inside, hook) = (entry(import.name.to_bytes()).filter(|_| joins_regions), hook(import.name.to_bytes()));
        if inside.is_none() && hook.is_none() {
            return None;
        }
        let stub = stub(address, inside.map_or(address, |entry| entry.function.expose_provenance()), hook);
        HAS_FAILED.fetch_or(stub.is_none(), Relaxed);
        stub
    };
    let changes: Vec<_> = imports.iter().filter_map(|import| Some((import.slot, stub_for(import)?))).collect();
    // SAFETY: the object has been relocated, and each stub leads to the function that it stands for or to ferry's own.
    if unsafe { object.write_slots(&changes) }.is_err() {
        HAS_FAILED.store(true, Relaxed);
    }
}
