//! What a CPU device does for GCC's code: it loads a copy of the program's files, and calls regions there.

mod imports;
mod module;
mod teams;

use std::path::Path;
use std::sync::Arc;

use ferry_device::{DeviceAddr, Launch, Module, Result, Setup};
use ferry_model::{Geometry, HostAddr, Image};
use ferry_sys::sanitizer::seeks_races;
use ferry_teams::DeviceIcvs;

use crate::{libgomp, races};

/// Stands for a program that has no offload code: the ELF header of a library with nothing in it.
pub const EMPTY_IMAGE: &[u8] = &{
    let mut header = [0; 64];
    header.split_at_mut(21).0.copy_from_slice(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0\x3e\0\x01");
    header
};

/// Has a private argument of a region point to another. A region's words end with its links, and their number.
#[derive(Clone, Copy)]
pub struct Link {
    pub holder: usize,
    pub offset: usize,
    pub target: usize,
}

impl Link {
    pub fn to_word(self) -> usize {
        self.holder << 40 | self.target << 16 | self.offset
    }

    fn from_word(word: usize) -> Self {
        Self { holder: word >> 40, target: word >> 16 & 0xff_ffff, offset: word & 0xffff }
    }
}

/// An OpenACC region, which has no `thread_limit`, is exactly one thread.
pub fn geometry(thread_limit: Option<u32>) -> Geometry {
    Geometry { exact: thread_limit.is_none(), ..Geometry::new(-1, thread_limit.unwrap_or(1) as i32, 0) }
}

/// A kernel's handle is its function's address, with this bit if its threads are ferry's own.
const ON_TEAMS: u64 = 1 << 63;

pub struct Loader;

impl ferry_cpu::Loader for Loader {
    fn stage(&self, image: &Image<'_>, setup: Setup, folder: Option<&Path>) -> Result<Arc<dyn Module>> {
        ferry_teams::set_host(&libgomp::Libgomp);
        if image.bytes == EMPTY_IMAGE {
            Ok(Arc::new(module::Empty))
        } else {
            module::stage(image.bytes, setup.number, folder)
        }
    }

    unsafe fn launch(&self, device: &DeviceIcvs, launch: Launch<'_>) {
        let (&mut count, words) = launch.arguments.split_last_mut().expect("a region's words end with a count");
        let (words, links) = words.split_at_mut(words.len() - count as usize);
        // SAFETY: a link lies inside a private item, and the kernel is a region's function that takes these words.
        unsafe {
            for Link { holder, offset, target } in links.iter().map(|&word| Link::from_word(word as usize)) {
                (DeviceAddr(words[holder]).to_host() + offset).as_ptr::<u64>().write_unaligned(words[target]);
            }
            let region = std::mem::transmute::<usize, libgomp::Region>((launch.kernel.0 & !ON_TEAMS) as usize);
            let words = words.as_mut_ptr().cast::<HostAddr>();
            match launch.geometry {
                Geometry { exact: true, .. } => region(words),
                Geometry { threads, .. } if launch.kernel.0 & ON_TEAMS != 0 => {
                    teams::run(device, region, words, threads[0])
                }
                Geometry { threads, .. } if seeks_races() => races::run_region(region, words, threads[0]),
                Geometry { threads, .. } => libgomp::run_as_initial_thread(region, words, threads[0]),
            }
        }
    }
}
