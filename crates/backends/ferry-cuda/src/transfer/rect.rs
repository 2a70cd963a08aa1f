//! Strided copies, in as few of the driver's 2-D and 3-D copies as its rules allow.

use ferry_device::{Place, Rect, Side};

use crate::driver::{Copy2d, Copy3d, CopyPlace, Driver, End2d, End3d, MEMORY_DEVICE, MEMORY_HOST, Stream};
use crate::failure::{DriverResult, INVALID_VALUE};

/// The widest pitch that any GPU takes.
const MAX_PITCH: usize = i32::MAX as usize;

fn place(place: Place) -> CopyPlace {
    match place {
        Place::Host(host) => CopyPlace { memory_type: MEMORY_HOST, host, ..CopyPlace::default() },
        Place::Device(device) => CopyPlace { memory_type: MEMORY_DEVICE, device, ..CopyPlace::default() },
    }
}

/// Returns `false` if the driver cannot do it, and the copy must go row by row.
///
/// # Safety
/// Both sides must be valid until `stream` has been waited for, and the context current.
pub unsafe fn copy(driver: &Driver, rect: &Rect, stream: Stream) -> DriverResult<bool> {
    let Rect { to, from, width, rows, planes } = *rect;
    let both = |holds: &dyn Fn(Side) -> bool| holds(to) && holds(from);
    let flat = |to: Place, from: Place, pitches: [usize; 2], height| {
        let end = |first, pitch| End2d { place: place(first), pitch, ..End2d::default() };
        let copy = Copy2d { to: end(to, pitches[0]), from: end(from, pitches[1]), width, height };
        // SAFETY: the rectangle's rows are valid until the stream has been waited for.
        unsafe { driver.cuMemcpy2DAsync_v2(&copy, stream) }
    };
    let takes = |pitch| (width..=MAX_PITCH).contains(&pitch);
    let queued = if rect.bytes() == 0 {
        Ok(())
    } else if rows == 1 && both(&|side| takes(side.plane_pitch)) {
        flat(to.first, from.first, [to.plane_pitch, from.plane_pitch], planes)
    } else if rows == 1 || !both(&|side| takes(side.row_pitch)) {
        return Ok(false);
    } else if planes > 1
        && both(&|side| side.plane_pitch % side.row_pitch == 0 && side.plane_pitch / side.row_pitch >= rows)
    {
        let end = |side: Side| {
            let (pitch, height) = (side.row_pitch, side.plane_pitch / side.row_pitch);
            End3d { place: place(side.first), pitch, height, ..End3d::default() }
        };
        let copy = Copy3d { to: end(to), from: end(from), width, height: rows, depth: planes };
        // SAFETY: the rectangle's rows are valid until the stream has been waited for.
        unsafe { driver.cuMemcpy3DAsync_v2(&copy, stream) }
    } else {
        (0..planes).try_for_each(|it| flat(to.row(it, 0), from.row(it, 0), [to.row_pitch, from.row_pitch], rows))
    };
    // Within a GPU, the driver promises to take only pitches of its own choice. Nor does it take partly pinned memory.
    queued.map(|()| true).or_else(|failure| if failure.code == INVALID_VALUE { Ok(false) } else { Err(failure) })
}
