//! What the host does for each opcode.

use std::ffi::c_int;
use std::io::Write;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ferry_device::DeviceAddr;

use super::files;
use super::format::Format;
use super::heap::Heap;
use super::ports::{C_LIBRARY, Call};
use super::stream::Stream;

const NOOP: u32 = 0;
const EXIT: u32 = 1;
const WRITE_TO_STDOUT: u32 = 2;
const WRITE_TO_STDERR: u32 = 3;
const WRITE_TO_STREAM: u32 = 4;
const PUTS: u32 = 5;
const MALLOC: u32 = 10;
const FREE: u32 = 11;
const HOST_CALL: u32 = 12;
const ABORT: u32 = 13;
const FFLUSH: u32 = 19;
const PRINTF_TO_STDOUT: u32 = 21;
const PRINTF_TO_STDERR: u32 = 22;
const PRINTF_TO_STREAM: u32 = 23;
/// The one opcode of LLVM's offload runtime.
const OMP_HOST_CALL: u32 = (b'o' as u32) << 24;

const FULL_HEAP: &str = "warning: a kernel's `malloc` has failed\n  help: raise LIBOMPTARGET_HEAP_SIZE";
const NO_HEAP: &str = "warning: a kernel's `calloc`, `realloc` or `aligned_alloc` has failed\n  \
                       help: use `malloc`, the only one that the library's `free` matches on NVIDIA's GPUs";

unsafe extern "C" {
    fn quick_exit(status: c_int) -> !;
}

pub fn answer(call: &mut Call<'_>, mut heap: Option<&mut Heap>, is_exiting: &AtomicBool) -> Option<()> {
    let number = call.opcode ^ C_LIBRARY;
    let streams = |call: &mut Call<'_>| match number {
        WRITE_TO_STREAM | PRINTF_TO_STREAM | FFLUSH => Some(call.receive()?.iter().map(|it| Stream(it[0])).collect()),
        WRITE_TO_STDERR | PRINTF_TO_STDERR => Some(vec![Stream::STDERR; call.lane_count()]),
        _ => Some(vec![Stream::STDOUT; call.lane_count()]),
    };
    match number {
        NOOP => call.receive().map(drop),
        WRITE_TO_STDOUT | WRITE_TO_STDERR | WRITE_TO_STREAM | PUTS => {
            let (streams, mut texts) = (streams(call)?, call.receive_bytes()?);
            texts.iter_mut().filter(|_| number == PUTS).for_each(|text| text.push(b'\n'));
            call.send(streams.iter().zip(texts).map(|(stream, text)| [stream.write(&text) as u64, 0]))
        }
        PRINTF_TO_STDOUT | PRINTF_TO_STDERR | PRINTF_TO_STREAM => print(&streams(call)?, call),
        FFLUSH => {
            let streams = streams(call)?;
            call.send(streams.iter().map(|stream| [stream.flush() as u64, 0]))
        }
        EXIT => {
            is_exiting.store(true, SeqCst);
            call.receive().and_then(|_| call.send([]))?;
            let status = call.receive()?.first()?[0];
            Stream::ALL.flush();
            // SAFETY: it takes no pointer. Exit handlers could wait for the kernel, so LLVM runs none either.
            unsafe { quick_exit(status as c_int) }
        }
        ABORT => fail("a kernel has called `abort`, or has failed an `assert`"),
        _ if number == HOST_CALL || call.opcode == OMP_HOST_CALL => call_function(call),
        _ if files::has(number) => files::answer(number, call),
        MALLOC => {
            let mut allocate = |len| match &mut heap {
                Some(heap) => heap.allocate(len).or_else(|| refuse_memory(FULL_HEAP)),
                None => refuse_memory(NO_HEAP),
            };
            let blocks = call.receive()?.into_iter().map(|packet| allocate(packet[0]));
            call.send(blocks.map(|block| [block.map_or(0, |it| it.0), 0]))
        }
        FREE => {
            let blocks = call.receive()?;
            heap.into_iter().for_each(|heap| blocks.iter().for_each(|it| heap.release(DeviceAddr(it[0]))));
            Some(())
        }
        _ => fail(&format!(
            "a kernel has asked the host for a service outside the C library, such as Fortran's I/O (RPC opcode {:#x})\n  \
             help: run it with --device liboffload, or on LLVM's runtime",
            call.opcode
        )),
    }
}

/// A kernel sends a copy of some bytes, and the address of a host function that takes a pointer to them.
fn call_function(call: &mut Call<'_>) -> Option<()> {
    let (data, functions) = (call.receive_bytes()?, call.receive()?);
    let results = data.iter().zip(functions).map(|(data, packet)| {
        let mut aligned = vec![0_u128; data.len().div_ceil(size_of::<u128>())];
        let copy = aligned.as_mut_ptr().cast::<u8>();
        // SAFETY: the copy is long enough, and the kernel has passed a function of this type.
        unsafe {
            copy.copy_from_nonoverlapping(data.as_ptr(), data.len());
            std::mem::transmute::<u64, unsafe extern "C" fn(*mut u8) -> u64>(packet[0])(copy)
        }
    });
    call.send(results.map(|result| [result, 0]))
}

/// The device runtime does not check what `malloc` returns.
fn refuse_memory(warning: &str) -> Option<DeviceAddr> {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| say(warning));
    None
}

/// The client knows neither how long its arguments are, nor which of them are strings, and is told both.
fn print(streams: &[Stream], call: &mut Call<'_>) -> Option<()> {
    let texts = call.receive_bytes()?;
    let formats = Vec::from_iter(texts.iter().map(|text| Format::parse(text)));
    call.send(formats.iter().map(|format| [format.arguments_len() as u64, 0]))?;
    let arguments = call.receive_bytes()?;
    let wanted = Vec::from_iter(formats.iter().zip(&arguments).map(|(format, it)| format.string_addresses(it)));
    let mut strings = vec![Vec::new(); formats.len()];
    for round in 0..wanted.iter().map(Vec::len).max().unwrap_or(0) {
        call.send(wanted.iter().map(|addresses| [0, addresses.get(round).copied().unwrap_or(0)]))?;
        strings.iter_mut().zip(call.receive_bytes()?).for_each(|(strings, string)| strings.push(string));
    }
    let result = |lane: usize| {
        let text = formats[lane].apply(&arguments[lane], &strings[lane]);
        text.filter(|text| streams[lane].write(text) == text.len()).map_or(-1, |text| text.len() as i64)
    };
    call.send((0..formats.len()).map(|lane| [result(lane) as u64, 0]))
}

fn say(message: &str) {
    // With standard error closed there is nowhere left to complain.
    let _ = std::io::stderr().write_all(format!("ferry: {message}\n").as_bytes());
}

/// The kernel's other threads may never end, so there is no construct to return an error from.
fn fail(message: &str) -> ! {
    ferry_sys::flush_stdout();
    say(&format!("error: {message}"));
    std::process::abort()
}
