//! Streams and events.

use std::ffi::c_uint;

use super::{Out, give};
use crate::Driver;
use crate::error::{NOT_READY, Result, Stop, misuse};
use crate::stream::{Event, Mark, Stream, Work};

#[doc(alias = "CU_STREAM_NON_BLOCKING")]
const NON_BLOCKING: c_uint = 1;
#[doc(alias = "CU_EVENT_DISABLE_TIMING")]
const UNTIMED: c_uint = 2;

impl Driver {
    /// Work is never done when it is first asked about, but polling gets it done.
    fn poll(&mut self, mark: Mark) -> Result<()> {
        let was_done = self.has_reached(mark);
        match self.wait_for(mark) {
            Ok(()) if was_done => Ok(()),
            Ok(()) | Err(Stop::Pause(_)) => Err(NOT_READY),
            failure => failure,
        }
    }
}

api! { driver;
    fn cuStreamCreate(stream: Out<'_, usize>, flags: c_uint) {
        if flags != NON_BLOCKING {
            misuse!("the stand-in does not model streams that wait for the default one");
        }
        give(stream, driver.streams.add(Stream::new(driver.current()?)))
    }

    // A real stream lives on until its work is done.
    fn cuStreamDestroy_v2(stream: usize) {
        let end = driver.end_of(stream);
        driver.wait_for(end)?;
        driver.streams.remove(stream);
        Ok(())
    }

    fn cuStreamSynchronize(stream: usize) {
        let end = driver.end_of(driver.named_stream(stream)?);
        driver.wait_for(end)
    }

    fn cuStreamQuery(stream: usize) {
        let end = driver.end_of(driver.named_stream(stream)?);
        driver.poll(end)
    }

    fn cuStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) {
        driver.events.get(event).mark.map_or(Ok(()), |mark| driver.enqueue(stream, Work::Wait(mark)))
    }

    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), data: usize) {
        driver.enqueue(stream, Work::Call(function, data))
    }

    fn cuEventCreate(event: Out<'_, usize>, flags: c_uint) {
        let gpu = driver.current()?;
        give(event, driver.events.add(Event { gpu, timed: flags & UNTIMED == 0, mark: None, reached: None }))
    }

    fn cuEventDestroy_v2 | cuEventDestroy(event: usize) {
        driver.events.remove(event);
        Ok(())
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let stream = driver.named_stream(stream)?;
        if driver.events.get(event).gpu != driver.streams.get(stream).gpu {
            misuse!("the event and the stream belong to different contexts");
        }
        driver.enqueue(stream, Work::Stamp(event))?;
        driver.events.get(event).mark = Some(driver.end_of(stream));
        driver.events.get(event).reached = None;
        Ok(())
    }

    fn cuEventSynchronize(event: usize) { driver.events.get(event).mark.map_or(Ok(()), |mark| driver.wait_for(mark)) }

    fn cuEventQuery(event: usize) { driver.events.get(event).mark.map_or(Ok(()), |mark| driver.poll(mark)) }

    fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: usize, end: usize) {
        let [start, end] = [start, end].map(|event| match driver.events.get(event) {
            Event { timed: true, mark: Some(_), reached, .. } => reached.ok_or(NOT_READY),
            _ => misuse!("the event has no timing, or was never recorded"),
        });
        give(milliseconds, (end? - start?).as_secs_f32() * 1e3)
    }
}
