//! Copies and fills. Each is checked when it is queued, and happens when something waits for it.

use std::ffi::c_uint;

use crate::Driver;
use crate::error::{INVALID_VALUE, Result, misuse};
use crate::memory::End::{self, Device, Host};
use crate::stream::{Copy, Side, Work};

#[doc(alias = "CU_MEMORYTYPE_HOST")]
pub const HOST_MEMORY: c_uint = 1;
#[doc(alias = "CU_MEMORYTYPE_DEVICE")]
pub const DEVICE_MEMORY: c_uint = 2;
/// Pageable bytes up to this length are read during the call. LLVM's runtime relies on that.
const STAGED: usize = 64 << 10;
const MAX_PITCH: usize = i32::MAX as usize;

#[repr(C)]
struct Place {
    memory_type: c_uint,
    host: u64,
    device: u64,
    array: usize,
}

#[repr(C)]
struct Side2d {
    origin: [usize; 2],
    place: Place,
    pitch: usize,
}

#[repr(C)]
struct Side3d {
    origin: [usize; 3],
    level: usize,
    place: Place,
    reserved: usize,
    pitch: usize,
    height: usize,
}

/// `CUDA_MEMCPY2D` and `CUDA_MEMCPY3D`.
#[repr(C)]
struct Described<S, const DIMENSIONS: usize> {
    from: S,
    to: S,
    extent: [usize; DIMENSIONS],
}

impl Place {
    fn side(&self, [x, y, z]: [usize; 3], pitch: usize, height: usize, width: usize) -> Side {
        if !(x + width..=MAX_PITCH).contains(&pitch) {
            misuse!("a pitch of {pitch} is not allowed for rows of {width} bytes");
        }
        let offset = (x + pitch * (y + height * z)) as u64;
        let first = match self.memory_type {
            HOST_MEMORY => Host(self.host + offset),
            DEVICE_MEMORY => Device(self.device + offset),
            other => misuse!("the stand-in does not model memory type {other}"),
        };
        Side { first, row_pitch: pitch, plane_pitch: pitch * height }
    }
}

impl Driver {
    fn copy(&mut self, [to, mut from]: [Side; 2], [width, rows, planes]: [usize; 3], stream: usize) -> Result<()> {
        if width * rows * planes == 0 {
            return Ok(());
        }
        for side in [to, from] {
            if let Host(address) = side.first
                && self.memory.is_partly_pinned(address, side.extent(width, rows, planes))
            {
                return Err(INVALID_VALUE);
            }
        }
        let mut staged = Vec::new();
        if let Host(address) = from.first
            && (rows * planes == 1 && width <= STAGED && self.memory.kind_of(address).is_none())
        {
            // SAFETY: blocks have been checked, and the program vouches for pageable memory, as to a real driver.
            staged.extend(unsafe { std::slice::from_raw_parts(self.memory.for_copy(from.first, width), width) });
            from.first = Host(staged.as_ptr() as u64);
        }
        self.enqueue(stream, Work::Copy(Copy { to, from, width, rows, planes, _staged: staged }))
    }

    fn copy_flat(&mut self, to: End, from: End, len: usize, stream: usize) -> Result<()> {
        self.copy([to, from].map(|first| Side { first, row_pitch: 0, plane_pitch: 0 }), [len, 1, 1], stream)
    }

    fn copy_now(&mut self, to: End, from: End, len: usize) -> Result<()> {
        self.copy_flat(to, from, len, 0)?;
        let end = self.end_of(self.named_stream(0)?);
        self.wait_for(end)
    }
}

api! { driver;
    fn cuMemcpyHtoD_v2(to: u64, from: u64, len: usize) { driver.copy_now(Device(to), Host(from), len) }

    fn cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) { driver.copy_now(Host(to), Device(from), len) }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        driver.copy_flat(Device(to), Host(from), len, stream)
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        driver.copy_flat(Host(to), Device(from), len, stream)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        driver.copy_flat(Device(to), Device(from), len, stream)
    }

    fn cuMemcpyPeerAsync(to: u64, _to_context: usize, from: u64, _from_context: usize, len: usize, stream: usize) {
        driver.copy_flat(Device(to), Device(from), len, stream)
    }

    fn cuMemcpy2DAsync_v2(copy: &Described<Side2d, 2>, stream: usize) {
        let [width, rows] = copy.extent;
        let side = |it: &Side2d| it.place.side([it.origin[0], it.origin[1], 0], it.pitch, 0, width);
        driver.copy([&copy.to, &copy.from].map(side), [width, rows, 1], stream)
    }

    fn cuMemcpy3DAsync_v2(copy: &Described<Side3d, 3>, stream: usize) {
        let [width, rows, _] = copy.extent;
        let side = |it: &Side3d| {
            if it.level != 0 || it.reserved != 0 || it.height < it.origin[1] + rows {
                misuse!("a reserved field is set, or planes of {} rows cannot hold {rows}", it.height);
            }
            it.place.side(it.origin, it.pitch, it.height, width)
        };
        driver.copy([&copy.to, &copy.from].map(side), copy.extent, stream)
    }

    fn cuMemsetD8Async(to: u64, byte: u8, len: usize, stream: usize) {
        driver.enqueue(stream, Work::Fill { to, byte, len })
    }
}

#[test]
fn layouts_agree_with_the_header() {
    macro_rules! fields {
        ($copy:ty: $($theirs:ident $($ours:ident).+),*) => {
            [$((stringify!($theirs), std::mem::offset_of!($copy, $($ours).+))),*]
        };
    }
    macro_rules! shared {
        ($copy:ty) => {
            fields!($copy:
                srcXInBytes from.origin, srcMemoryType from.place.memory_type, srcHost from.place.host,
                srcDevice from.place.device, srcPitch from.pitch, dstXInBytes to.origin, WidthInBytes extent)
        };
    }
    let mut claims = ferry_tests::cuda_header::Claims::default();
    claims.layout("CUDA_MEMCPY2D", size_of::<Described<Side2d, 2>>(), &shared!(Described<Side2d, 2>));
    let deeper = fields!(Described<Side3d, 3>: srcLOD from.level, reserved0 from.reserved, srcHeight from.height);
    let fields = [&shared!(Described<Side3d, 3>)[..], &deeper].concat();
    claims.layout("CUDA_MEMCPY3D", size_of::<Described<Side3d, 3>>(), &fields);
    claims.check().unwrap();
}
