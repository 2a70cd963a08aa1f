//! The host's streams, as kernels use them. A kernel must pass an open one, as it would have to on the host.

use std::ffi::{CStr, c_int};

use libc::FILE;

unsafe extern "C" {
    static stdin: *mut FILE;
    static stdout: *mut FILE;
    static stderr: *mut FILE;
}

/// As the client names a stream: a standard one by its two lowest bits, and any other by its address on the host.
#[derive(Clone, Copy)]
pub struct Stream(pub u64);

impl Stream {
    /// For `fflush`.
    pub const ALL: Self = Self(0);
    pub const STDOUT: Self = Self(2);
    pub const STDERR: Self = Self(3);

    pub fn file(self) -> *mut FILE {
        // SAFETY: these are the C library's own variables.
        unsafe { [self.0 as *mut FILE, stdin, stdout, stderr][self.0 as usize & 3] }
    }

    /// In one piece, and through the program's own buffer, so that it keeps its place among what the host prints.
    pub fn write(self, bytes: &[u8]) -> usize {
        // SAFETY: the stream is open.
        if self.0 == 0 { 0 } else { unsafe { libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), self.file()) } }
    }

    pub fn read(self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0_u8; len];
        // SAFETY: the stream is open, and the buffer has this length.
        let len = unsafe { libc::fread(bytes.as_mut_ptr().cast(), 1, len, self.file()) };
        bytes.truncate(len);
        bytes
    }

    /// As `fgets`, with the NUL. It is empty at the end of the stream.
    pub fn read_line(self, room: c_int) -> Vec<u8> {
        let mut bytes = vec![0_u8; room.max(0) as usize];
        // SAFETY: the stream is open, and the buffer has this room.
        let has_read = !unsafe { libc::fgets(bytes.as_mut_ptr().cast(), room, self.file()) }.is_null();
        CStr::from_bytes_until_nul(&bytes)
            .ok()
            .filter(|_| has_read)
            .map_or(Vec::new(), |it| it.to_bytes_with_nul().into())
    }

    pub fn flush(self) -> c_int {
        // SAFETY: the stream is open, or null, which stands for all.
        unsafe { libc::fflush(self.file()) }
    }
}
