//! How a kernel is to be started.

/// What the program asked of a kernel's teams and threads. Zero means that it left the choice to the runtime.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Geometry {
    /// A region without a `teams` construct has one team.
    pub teams: [u32; 3],
    pub threads: [u32; 3],
    pub trip_count: u64,
    /// The bytes of `dyn_groupprivate` or `ompx_dyn_cgroup_mem`.
    pub dynamic_bytes: u32,
    pub fallback: Fallback,
    /// Whether the teams and threads are to be taken as they are, as for `ompx_bare`.
    pub exact: bool,
}

impl Geometry {
    /// `teams` is -1 without a `teams` construct.
    #[inline]
    pub const fn new(teams: i32, threads: i32, trip_count: u64) -> Self {
        Self {
            teams: [if teams < 0 { 1 } else { teams as u32 }, 0, 0],
            threads: [if threads < 0 { 0 } else { threads as u32 }, 0, 0],
            trip_count,
            dynamic_bytes: 0,
            fallback: Fallback::Abort,
            exact: false,
        }
    }
}

/// What a team gets when its dynamic memory does not fit the device's fast memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Fallback {
    #[default]
    Abort,
    Null,
    DefaultMemory,
}

/// How a kernel takes its arguments, and the pointer to its launch environment, which the back end provides.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Convention {
    /// One word for each argument, and no environment.
    #[default]
    Plain,
    EnvironmentFirst,
    EnvironmentLast,
    /// As `EnvironmentLast` for a kernel that is shaped for a GPU. Any other takes one array, of the words' addresses.
    PointerArray,
}

impl Convention {
    /// Which of a kernel's `count` words is the launch environment.
    #[inline]
    pub fn environment(self, count: usize) -> Option<usize> {
        match self {
            Self::Plain => None,
            Self::EnvironmentFirst => (count != 0).then_some(0),
            Self::EnvironmentLast | Self::PointerArray => count.checked_sub(1),
        }
    }
}

/// What a tool is told of target tasks, each on the thread that it is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskEvent {
    /// The thread starts the task with this number.
    Running(u64),
    /// The thread has ended it. Unless it `is_awaited`, its own thread has gone on already.
    Ended { number: u64, is_awaited: bool },
    /// The thread has made the task, and goes on. As a rule it is complete, but the program may not rely on that.
    Deferred(u64),
    /// The thread waits for its tasks.
    Waiting,
}
