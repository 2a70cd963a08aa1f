//! What the host does for each opcode.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use libc::FILE;

use super::format::Format;
use super::ports::{C_LIBRARY, Call};

const NOOP: u32 = 0;
const EXIT: u32 = 1;
const WRITE_TO_STDOUT: u32 = 2;
const WRITE_TO_STDERR: u32 = 3;
const WRITE_TO_STREAM: u32 = 4;
const PUTS: u32 = 5;
const ABORT: u32 = 13;
const FFLUSH: u32 = 19;
const PRINTF_TO_STDOUT: u32 = 21;
const PRINTF_TO_STDERR: u32 = 22;
const PRINTF_TO_STREAM: u32 = 23;
/// The one opcode of LLVM's offload runtime.
const OMP_HOST_CALL: u32 = (b'o' as u32) << 24;

unsafe extern "C" {
    static stdin: *mut FILE;
    static stdout: *mut FILE;
    static stderr: *mut FILE;
    fn quick_exit(status: c_int) -> !;
}

/// As the client names a stream: a standard one by its two lowest bits, and any other by its address on the host.
#[derive(Clone, Copy)]
struct Stream(u64);

impl Stream {
    const STDOUT: Self = Self(2);
    const STDERR: Self = Self(3);

    fn file(self) -> *mut FILE {
        // SAFETY: these are the C library's own variables.
        unsafe { [self.0 as *mut FILE, stdin, stdout, stderr][self.0 as usize & 3] }
    }

    /// In one piece, and through the program's own buffer, so that it keeps its place among what the host prints.
    fn write(self, bytes: &[u8]) -> usize {
        // SAFETY: the kernel has passed an open stream, as it would have to on the host.
        if self.0 == 0 { 0 } else { unsafe { libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), self.file()) } }
    }

    fn flush(self) -> c_int {
        // SAFETY: the stream is open, or null, which stands for all.
        unsafe { libc::fflush(self.file()) }
    }
}

pub fn answer(call: &mut Call<'_>, is_exiting: &AtomicBool) -> Option<()> {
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
            Stream(0).flush();
            // SAFETY: it takes no pointer. Exit handlers could wait for the kernel, so LLVM runs none either.
            unsafe { quick_exit(status as c_int) }
        }
        ABORT => fail("a kernel has called `abort`, or has failed an `assert`"),
        _ => fail(&format!(
            "a kernel has asked the host for {} (RPC opcode {:#x}), which ferry does not serve\n  \
             help: kernels can print, flush, `assert`, `abort` and `exit`; do the rest outside the region",
            function_of(call.opcode),
            call.opcode
        )),
    }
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

fn function_of(opcode: u32) -> &'static str {
    match opcode ^ C_LIBRARY {
        _ if opcode == OMP_HOST_CALL => "`__llvm_omp_host_call`",
        6 => "`fread` or `getc`",
        7 => "`fgets`",
        8 => "`fopen`",
        9 => "`fclose`",
        10 => "`malloc`",
        11 => "`free`",
        12 => "`rpc_host_call`",
        14 => "`feof`",
        15 => "`ferror`",
        16 => "`clearerr`",
        17 => "`fseek`",
        18 => "`ftell`",
        20 => "`ungetc`",
        27 => "`remove`",
        28 => "`rename`",
        29 => "`system`",
        _ => "a service outside the C library, such as Fortran's I/O",
    }
}

/// The kernel's other threads may never end, so there is no construct to return an error from.
fn fail(message: &str) -> ! {
    ferry_sys::flush_stdout();
    // With standard error closed there is nowhere left to complain.
    let _ = std::io::stderr().write_all(format!("ferry: error: {message}\n").as_bytes());
    std::process::abort()
}
