//! The functions that the driver supplies to kernels.

use std::ffi::CString;

use super::thread::Step;
use crate::error::{Result, misuse};
use crate::memory::Kind;

/// It is linked into every program. `service` is the stand-in's own instruction.
pub const PTX: &str = "
.weak .func (.param .b64 block) malloc(.param .b64 len) {
    .reg .b64 %a; ld.param.b64 %a, [len]; service.malloc %a, %a; st.param.b64 [block], %a;
}
.weak .func free(.param .b64 block) {
    .reg .b64 %a; ld.param.b64 %a, [block]; service.free %a, %a;
}
.weak .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values) {
    .reg .b64 %a; .reg .b64 %b; ld.param.b64 %a, [format]; ld.param.b64 %b, [values];
    service.print %a, %a, %b; st.param.b32 [count], %a;
}";

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

#[derive(Clone, Copy)]
pub enum Service {
    Malloc,
    Free,
    Print,
}

impl Service {
    pub fn named(name: &str) -> Option<Self> {
        [("malloc", Self::Malloc), ("free", Self::Free), ("print", Self::Print)]
            .into_iter()
            .find_map(|(known, service)| (known == name).then_some(service))
    }
}

impl Step<'_, '_> {
    pub fn serve(&mut self, service: Service, [first, second]: [u64; 2]) -> Result<u64> {
        let super::Machine { number, gpu, memory } = &mut *self.machine;
        Ok(match service {
            Service::Malloc if first as usize > gpu.heap_limit.saturating_sub(gpu.heap_used) => 0,
            Service::Malloc => {
                memory.allocate(*number, first as usize).inspect(|_| gpu.heap_used += first as usize).unwrap_or(0)
            }
            Service::Free if first == 0 => 0,
            Service::Free => {
                gpu.heap_used -= memory.release(first, |kind| kind == Kind::Device(*number));
                0
            }
            Service::Print => self.print(first, second)?,
        })
    }

    fn string(&mut self, address: u64) -> Result<CString> {
        let mut bytes = Vec::new();
        while let byte @ 1.. = self.load(address + bytes.len() as u64, 1)? {
            bytes.push(byte as u8);
        }
        Ok(CString::new(bytes).expect("it ends before its NUL"))
    }

    /// Hands the format to the C library, one conversion at a time. Returns their count.
    fn print(&mut self, format: u64, mut values: u64) -> Result<u64> {
        let (format, mut count) = (self.string(format)?, 0);
        let mut rest = format.as_bytes();
        while !rest.is_empty() {
            let percent = rest.iter().position(|&byte| byte == b'%');
            let is_conversion = |byte: &u8| !b"-+ #.0123456789hlz".contains(byte);
            let last = percent.and_then(|at| Some(at + 1 + rest[at + 1..].iter().position(is_conversion)?));
            let piece = rest.split_off(..last.map_or(rest.len(), |last| last + 1)).expect("it lies in the format");
            let conversion = last.map_or(b'%', |last| piece[last]);
            let is_long = piece[percent.unwrap_or(0)..].iter().any(|byte| b"lz".contains(byte));
            let len = match conversion {
                b'%' => 0,
                b'c' | b'd' | b'i' | b'o' | b'u' | b'x' | b'X' if !is_long => 4,
                b'd' | b'i' | b'o' | b'u' | b'x' | b'X' | b'p' | b's' | b'e' | b'f' | b'g' => 8,
                other => misuse!("the stand-in's printf lacks %{}", other as char),
            };
            let mut value = 0;
            if len > 0 {
                values = values.next_multiple_of(len);
                (value, values, count) = (self.load(values, len as usize)?, values + len, count + 1);
            }
            let text = if conversion == b's' { self.string(value)? } else { CString::default() };
            let piece = CString::new(piece).expect("it is part of a C string");
            // SAFETY: the piece has at most one conversion, and gets a value of that type.
            unsafe {
                match conversion {
                    b's' => libc::fprintf(stdout, piece.as_ptr(), text.as_ptr()),
                    b'e' | b'f' | b'g' => libc::fprintf(stdout, piece.as_ptr(), f64::from_bits(value)),
                    _ => libc::fprintf(stdout, piece.as_ptr(), value),
                };
            }
        }
        Ok(count)
    }
}
