//! The calls of the GPU C library that open, read and rename files, or run a command.

use std::ffi::{CStr, CString, c_int, c_long};

use super::ports::{Call, Packet};
use super::stream::Stream;

const FREAD: u32 = 6;
const FGETS: u32 = 7;
const FOPEN: u32 = 8;
const FCLOSE: u32 = 9;
const FEOF: u32 = 14;
const FERROR: u32 = 15;
const CLEARERR: u32 = 16;
const FSEEK: u32 = 17;
const FTELL: u32 = 18;
const UNGETC: u32 = 20;
const REMOVE: u32 = 27;
const RENAME: u32 = 28;
const SYSTEM: u32 = 29;

pub fn has(number: u32) -> bool {
    matches!(number, FREAD..=FCLOSE | FEOF..=FTELL | UNGETC | REMOVE..=SYSTEM)
}

pub fn answer(number: u32, call: &mut Call<'_>) -> Option<()> {
    let results: Vec<i64> = match number {
        FREAD => {
            let contents = Vec::from_iter(call.receive()?.iter().map(|it| Stream(it[1]).read(it[0] as usize)));
            call.send_bytes(&contents)?;
            contents.iter().map(|bytes| bytes.len() as i64).collect()
        }
        FGETS => {
            let lines = Vec::from_iter(call.receive()?.iter().map(|it| Stream(it[1]).read_line(it[0] as c_int)));
            return call.send_bytes(&lines);
        }
        FOPEN => {
            let paths = receive_texts(call)?;
            let modes = call.receive()?.into_iter().map(|packet| text(&packet.map(u64::to_le_bytes).concat()));
            // SAFETY: both are C strings.
            paths
                .iter()
                .zip(modes)
                .map(|(path, mode)| unsafe { libc::fopen(path.as_ptr(), mode.as_ptr()) } as i64)
                .collect()
        }
        RENAME => {
            let pairs = receive_texts(call)?.into_iter().zip(receive_texts(call)?);
            // SAFETY: both are C strings.
            pairs.map(|(old, new)| unsafe { libc::rename(old.as_ptr(), new.as_ptr()) }.into()).collect()
        }
        REMOVE | SYSTEM => {
            let function = if number == REMOVE { libc::remove } else { libc::system };
            // SAFETY: both take a C string.
            receive_texts(call)?.iter().map(|text| unsafe { function(text.as_ptr()) }.into()).collect()
        }
        _ => call.receive()?.iter().map(|packet| on_stream(number, packet)).collect(),
    };
    call.send(results.into_iter().map(|result| [result as u64, 0]))
}

/// The calls whose arguments are words.
fn on_stream(number: u32, &[first, second, third, ..]: &Packet) -> i64 {
    let file = Stream(if number == UNGETC { second } else { first }).file();
    // SAFETY: the kernel has passed an open stream.
    unsafe {
        match number {
            FCLOSE => libc::fclose(file).into(),
            FEOF => libc::feof(file).into(),
            FERROR => libc::ferror(file).into(),
            FSEEK => libc::fseek(file, second as c_long, third as c_int).into(),
            FTELL => libc::ftell(file),
            UNGETC => libc::ungetc(first as c_int, file).into(),
            _ => {
                debug_assert_eq!(number, CLEARERR);
                libc::clearerr(file);
                0
            }
        }
    }
}

fn receive_texts(call: &mut Call<'_>) -> Option<Vec<CString>> {
    Some(call.receive_bytes()?.iter().map(|bytes| text(bytes)).collect())
}

fn text(bytes: &[u8]) -> CString {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().into()
}
