//! Sets of processors, and which place each thread of a team gets.

use std::ffi::c_ulong;
use std::ops::Range;

use crate::schedule::block;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProcBind {
    Primary,
    Close,
    Spread,
}

impl ProcBind {
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "primary" | "master" => Some(Self::Primary),
            "close" => Some(Self::Close),
            "spread" => Some(Self::Spread),
            _ => None,
        }
    }
}

/// A thread's place, and the partition of the place list that the teams it forks may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    pub place: u32,
    first: u32,
    len: u32,
}

impl Placement {
    pub fn among_all(place: u32, places: u32) -> Self {
        Self { place: place.min(places - 1), first: 0, len: places }
    }

    pub fn partition(self) -> Range<u32> {
        self.first..self.first + self.len
    }

    /// The placement of thread `number` of the `count` that this thread forks.
    pub fn of_child(self, policy: ProcBind, number: u32, count: u32) -> Self {
        let Self { place, first, len } = self;
        let own = place.saturating_sub(first).min(len - 1);
        // With more threads than places, neighbours share one.
        let steps = if count <= len { number } else { (u64::from(number) * u64::from(len) / u64::from(count)) as u32 };
        let near = first + (own + steps) % len;
        match policy {
            ProcBind::Primary => self,
            ProcBind::Close => Self { place: near, ..self },
            ProcBind::Spread if count >= len => Self { place: near, first: near, len: 1 },
            ProcBind::Spread => {
                let part = |index: u32| block(index.into(), count.into(), len.into());
                let home = (0..count).position(|index| part(index).contains(&own.into())).unwrap_or(0) as u32;
                let Range { start, end } = part((home + number) % count);
                let first = first + start as u32;
                Self { place: if number == 0 { place } else { first }, first, len: (end - start) as u32 }
            }
        }
    }
}

const WORD: usize = c_ulong::BITS as usize;
/// The most processors that Linux can be configured for.
const MAX_CPUS: usize = 8192;

/// An affinity mask, as the kernel takes it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CpuSet(Vec<c_ulong>);

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus {
            words.resize(words.len().max(cpu / WORD + 1), 0);
            words[cpu / WORD] |= 1 << (cpu % WORD);
        }
        Self(words)
    }
}

impl CpuSet {
    /// That of the main thread, since the program may have pinned the calling one.
    pub fn of_process() -> Self {
        Some(Self::of(std::process::id() as libc::pid_t)).filter(|it| !it.0.is_empty()).unwrap_or_else(|| Self::of(0))
    }

    fn of(thread: libc::pid_t) -> Self {
        let mut words = vec![0; MAX_CPUS / WORD];
        // SAFETY: the call writes no more than the size that it is given.
        unsafe { libc::sched_getaffinity(thread, size_of_val(&*words), words.as_mut_ptr().cast()) };
        Self(words).iter().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let words = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        words.flat_map(|(index, word)| {
            (0..WORD).filter(move |bit| word >> bit & 1 != 0).map(move |bit| index * WORD + bit)
        })
    }

    /// Moves the calling thread here. A set that the process may no longer use leaves it where it is.
    pub fn bind(&self) {
        // SAFETY: the call reads no more than the size that it is given.
        unsafe { libc::sched_setaffinity(0, size_of_val(&*self.0), self.0.as_ptr().cast()) };
    }

    /// How many of these processors the cgroup's quota can keep busy.
    pub fn usable(&self) -> u32 {
        // The standard library answers for the calling thread's mask.
        let own = Some(Self::of(0)).filter(|own| own != self).inspect(|_| self.bind());
        let count = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        own.inspect(Self::bind);
        count
    }
}

#[test]
fn threads_are_placed_as_openmp_says() {
    let places = |policy, from, count| -> Vec<_> {
        let child = |number| Placement::among_all(from, 8).of_child(policy, number, count);
        (0..count).map(child).map(|it| (it.place, it.partition())).collect()
    };
    assert_eq!(places(ProcBind::Primary, 3, 2), [(3, 0..8), (3, 0..8)]);
    assert_eq!(places(ProcBind::Close, 6, 3), [(6, 0..8), (7, 0..8), (0, 0..8)]);
    assert_eq!(places(ProcBind::Spread, 4, 3), [(4, 3..6), (6, 6..8), (0, 0..3)]);
    assert_eq!(places(ProcBind::Spread, 0, 16)[1..4], [(0, 0..1), (1, 1..2), (1, 1..2)]);
}
