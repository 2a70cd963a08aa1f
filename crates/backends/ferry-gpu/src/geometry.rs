//! The grid and the block of a launch. They are LLVM's, since programs have been tuned to those.

#![forbid(unsafe_code)]

use ferry_device::{DeviceError, Result};
use ferry_model::Geometry;

#[derive(Debug, Clone, Copy)]
pub struct GeometryOptions {
    pub max_teams: Option<u32>,
    pub max_threads: Option<u32>,
    /// How far a short loop's blocks may shrink, so that it has more of them.
    pub min_threads: u32,
    /// Whether a long loop gets a bounded grid, whose blocks each take many iterations.
    pub reuse_blocks: bool,
}

impl Default for GeometryOptions {
    fn default() -> Self {
        Self { max_teams: None, max_threads: None, min_threads: 32, reuse_blocks: true }
    }
}

/// How a kernel spreads its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// One thread of each team runs the region, in a warp of its own, and wakes the others for `parallel`.
    Generic,
    /// Written as `Generic`, but the compiler has done away with the extra warp.
    Converted,
    /// Every thread runs the region.
    Spmd,
    /// Every thread runs exactly one iteration, so the grid must cover the loop.
    NoLoop,
    /// It uses no device runtime, and gets the shape that it asks for.
    Bare,
}

impl Mode {
    /// From the byte in a kernel environment.
    pub fn from_environment(byte: u8) -> Result<Self> {
        Ok(match byte {
            0 => Self::Bare,
            1 => Self::Generic,
            2 => Self::Spmd,
            3 => Self::Converted,
            6 => Self::NoLoop,
            _ => return Err(DeviceError::new(format!("execution mode {byte} is newer than this ferry"))),
        })
    }

    /// From `KERNEL_exec_mode`. The compilers that write only that have no bare kernels, and clang 13's zero is SPMD.
    pub fn from_variable(byte: u8) -> Result<Self> {
        if byte == 0 { Ok(Self::Spmd) } else { Self::from_environment(byte) }
    }
}

/// What the GPU allows one kernel, and what it gives a launch that asks for nothing.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub warp: u32,
    pub default_threads: u32,
    pub default_blocks: u32,
    pub max_threads: u32,
    pub max_blocks: u32,
    /// The dynamic shared memory that a team has without asking for more.
    pub shared_bytes: u32,
}

/// What the compiler and the GPU allow one kernel.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub mode: Mode,
    pub min_threads: u32,
    pub limits: Limits,
    /// Up to clang 16, a short loop keeps full blocks.
    pub shrinks_blocks: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

impl Shape {
    pub fn teams(&self) -> usize {
        self.grid.iter().fold(1, |teams, &count| teams.saturating_mul(count as usize))
    }
}

impl Bounds {
    /// `None` if a kernel without a loop has more iterations than a grid has threads.
    #[inline]
    pub fn shape(&self, asked: &Geometry, options: &GeometryOptions) -> Option<Shape> {
        if self.mode == Mode::Bare || asked.exact {
            return Some(Shape { grid: asked.teams.map(|it| it.max(1)), block: asked.threads.map(|it| it.max(1)) });
        }
        let ([teams, ..], [limit, ..], trips) = (asked.teams, asked.threads, asked.trip_count);
        let Limits { warp, default_threads, max_threads, max_blocks, .. } = self.limits;
        let default_blocks = u64::from(self.limits.default_blocks);
        let wanted = match (limit, self.mode) {
            (0, _) => default_threads.max(self.min_threads),
            (_, Mode::Generic) => limit.saturating_add(warp),
            _ => limit,
        };
        let mut threads = wanted.min(max_threads).min(options.max_threads.unwrap_or(u32::MAX)).max(1);
        let per_thread = matches!(self.mode, Mode::Spmd | Mode::NoLoop);
        if self.mode == Mode::Spmd && self.shrinks_blocks && teams == 0 && limit == 0 && trips != 0 {
            let per_block = trips.div_ceil(default_blocks).min(threads.into()) as u32;
            let fills_all_blocks = trips >= default_blocks * u64::from(options.min_threads);
            threads = threads.min(if fills_all_blocks { per_block.next_power_of_two() } else { options.min_threads });
        }
        let needed = if per_thread { trips.div_ceil(threads.into()) } else { trips };
        let blocks = match (teams, needed) {
            (_, 1..) if self.mode == Mode::NoLoop => {
                let blocks = u32::try_from(needed).ok().filter(|&blocks| blocks <= max_blocks)?;
                return Some(Shape { grid: [blocks.max(teams), 1, 1], block: [threads, 1, 1] });
            }
            (1.., _) => teams.into(),
            (0, 0) if self.mode == Mode::NoLoop => 1,
            (0, 0) => default_blocks,
            _ if options.reuse_blocks => needed.min(default_blocks),
            _ => needed,
        };
        let most = max_blocks.min(options.max_teams.unwrap_or(u32::MAX));
        Some(Shape { grid: [blocks.min(most.into()) as u32, 1, 1], block: [threads, 1, 1] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        warp: 32,
        default_threads: 128,
        default_blocks: 3200,
        max_threads: 128,
        max_blocks: i32::MAX as u32,
        shared_bytes: 0,
    };
    const SPMD: Bounds = Bounds { mode: Mode::Spmd, min_threads: 1, limits: LIMITS, shrinks_blocks: true };

    fn shape(bounds: Bounds, options: GeometryOptions, teams: i32, threads: i32, trips: u64) -> (u32, u32) {
        let shape = bounds.shape(&Geometry::new(teams, threads, trips), &options).unwrap();
        (shape.grid[0], shape.block[0])
    }

    #[test]
    fn clang_13_numbers_its_modes_in_its_own_way() {
        assert_eq!([0, 1, 2].map(Mode::from_variable), [Mode::Spmd, Mode::Generic, Mode::Spmd].map(Ok));
        assert_eq!(Mode::from_environment(0), Ok(Mode::Bare));
        assert!(Mode::from_environment(9).unwrap_err().to_string().contains("newer than this ferry"));
    }

    #[test]
    fn a_loop_is_spread_over_the_gpu() {
        let of = |bounds, teams, threads, trips| shape(bounds, GeometryOptions::default(), teams, threads, trips);
        assert_eq!(of(SPMD, 0, 0, 1000), (32, 32));
        assert_eq!(of(SPMD, 0, 0, 150_000), (2344, 64));
        assert_eq!(of(SPMD, 0, 0, 10_000_000), (3200, 128));
        assert_eq!(of(SPMD, 0, 0, u64::MAX), (3200, 128));
        assert_eq!(of(SPMD, 0, 100, 1000), (10, 100));
        assert_eq!(of(SPMD, 5000, 0, 1000), (5000, 128));
        assert_eq!(of(SPMD, -1, 0, 0), (1, 128));
        assert_eq!(of(Bounds { shrinks_blocks: false, ..SPMD }, 0, 0, 1000), (8, 128));
        assert_eq!(of(Bounds { mode: Mode::NoLoop, ..SPMD }, 0, 0, 1000), (8, 128));
        assert_eq!(of(Bounds { mode: Mode::NoLoop, ..SPMD }, 0, 0, 0), (1, 128));
        assert_eq!(of(Bounds { mode: Mode::Generic, ..SPMD }, 0, 64, 1000), (1000, 96));
        assert_eq!(of(Bounds { mode: Mode::Converted, ..SPMD }, 0, 64, 0), (3200, 64));
    }

    #[test]
    fn settings_bound_the_grid_but_never_drop_iterations() {
        let few = GeometryOptions { max_teams: Some(7), max_threads: Some(64), ..Default::default() };
        let no_loop = Bounds { mode: Mode::NoLoop, ..SPMD };
        assert_eq!(shape(SPMD, few, 0, 0, 1_000_000), (7, 64));
        assert_eq!(shape(no_loop, few, 0, 0, 1_000_000), (15_625, 64));
        assert_eq!(no_loop.shape(&Geometry::new(0, 0, 1 << 50), &few), None);
        let unbounded = GeometryOptions { reuse_blocks: false, ..Default::default() };
        assert_eq!(shape(SPMD, unbounded, 0, 0, 10_000_000), (78_125, 128));
        assert_eq!(shape(SPMD, unbounded, 0, 0, 0), (3200, 128));
    }
}
