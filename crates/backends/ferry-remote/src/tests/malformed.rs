//! The client and the server against made-up and damaged messages.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::Arc;

use ferry_device::testing::MemoryDevice;
use ferry_device::{
    Device, DeviceAddr, DeviceError, DeviceInfo, Kernel, Launch, Module, Op, Place, Queue, Rect, Result, Setup, Symbol,
};
use ferry_model::{Convention, Geometry, Image};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{CRASH_RECORD, client, download};
use crate::channel::Channel;
use crate::server::{Server, Service, Session};
use crate::wire::{self, Answer, Bytes, ControlMessage, INLINE, Offers, Reply, Route, Rows, Step};

/// A channel that has these frames to give and a little bulk data, and takes anything.
struct Script {
    frames: VecDeque<Vec<u8>>,
    bulk_left: usize,
}

impl Script {
    fn channel(frames: &[Vec<u8>]) -> Box<dyn Channel> {
        Box::new(Self { frames: frames.to_vec().into(), bulk_left: 1 << 16 })
    }

    fn ended() -> DeviceError {
        DeviceError::new("the script has ended")
    }
}

impl Channel for Script {
    fn send(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn receive(&mut self, frame: &mut Vec<u8>) -> Result<()> {
        self.frames.pop_front().map(|next| *frame = next).ok_or_else(Self::ended)
    }

    fn send_bulk(&mut self, bytes: &[u8]) -> Result<()> {
        self.bulk_left.checked_sub(bytes.len()).map(|left| self.bulk_left = left).ok_or_else(Self::ended)
    }

    fn receive_bulk(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.send_bulk(bytes).map(|()| bytes.fill(1))
    }
}

/// A device that takes any address of its own, and touches every host byte that it is given.
#[derive(Clone)]
struct Lenient(DeviceInfo);

impl Device for Lenient {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn fit(&self, _: &Image<'_>) -> Result<u32> {
        Ok(0)
    }

    fn stage(&self, _: &Image<'_>, _: Setup) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(self.clone()))
    }

    fn allocate(&self, _: usize, align: usize) -> Result<DeviceAddr> {
        assert!(align.is_power_of_two() && align <= 4096);
        Ok(DeviceAddr(4096))
    }

    unsafe fn release(&self, _: DeviceAddr, _: usize, _: usize) {}

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.clone()))
    }

    fn connect(&self, _: &dyn Device) -> bool {
        false
    }
}

impl Module for Lenient {
    fn open(&self) -> Result<()> {
        Ok(())
    }

    fn variable(&self, _: &CStr) -> Result<Option<Symbol>> {
        Ok(None)
    }

    fn kernel(&self, _: &CStr) -> Result<Option<Kernel>> {
        Ok(Some(Kernel(77)))
    }
}

impl Queue for Lenient {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        for &op in batch {
            // SAFETY: a server passes on only ranges that it owns, which is what is being tested.
            unsafe {
                match op {
                    Op::Upload { from, len, .. } => _ = std::slice::from_raw_parts(from.as_ptr::<u8>(), len).to_vec(),
                    Op::Download { to, len, .. } => to.as_ptr::<u8>().write_bytes(2, len),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        let op = Op::copy(rect.to.first, rect.from.first, rect.width.wrapping_mul(rect.rows));
        let is_packed =
            |side: ferry_device::Side| matches!(side.first, Place::Device(_)) || side.row_pitch == rect.width;
        assert!(is_packed(rect.to) && is_packed(rect.from));
        // SAFETY: the step is one row of the server's rectangle.
        unsafe { self.transfer(op.as_slice()) }
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        assert_eq!(launch.kernel, Kernel(77));
        launch.convention.environment(launch.arguments.len()).inspect(|&index| launch.arguments[index] = 0);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

fn encoded(messages: &[impl serde::Serialize]) -> Vec<u8> {
    let mut frame = Vec::new();
    messages.iter().for_each(|message| wire::append(&mut frame, message));
    frame
}

/// One of every step, in an order that a server accepts up to the last two.
fn every_step() -> Vec<Step<'static>> {
    let (data, name, rows) = (Bytes(&[7; 16]), Bytes(b"name\0"), Rows { first: 300, pitch: 9 });
    let (peer, geometry) = (Route { rank: 1, channel: 2 }, Geometry::new(3, 4, 5));
    vec![
        Step::Fit { len: 30 },
        Step::Load { len: 30, libraries: Bytes(b""), number: 1, device_count: 2 },
        Step::Variable { module: 0, name },
        Step::Kernel { module: 0, name },
        Step::Start { module: 0, indirect: data },
        Step::Allocate { len: 9, align: 16 },
        Step::Upload { to: 1, data },
        Step::Download { from: 1, len: 20 },
        Step::Store { to: 1, word: !0 },
        Step::Move { to: 1, from: 2, len: 3 },
        Step::Fill { to: 1, byte: 2, len: 3 },
        Step::Holds { at: 1, word: 2 },
        Step::Undefined { at: 1, len: 2 },
        Step::EndBatch,
        Step::UploadBulk { to: 1, len: 200 },
        Step::DownloadBulk { from: 1, len: 200 },
        Step::UploadRows { to: rows, width: 4, data },
        Step::DownloadRows { from: rows, width: 4, count: 5 },
        Step::MoveRows { to: rows, from: rows, width: 4, count: 5 },
        Step::Launch { kernel: 0, arguments: data, convention: Convention::EnvironmentLast, geometry },
        Step::Mark,
        Step::Release { address: 1, len: 9, align: 16 },
        Step::Trim,
        Step::Share { module: 0, name: data, first: 0 },
        Step::Stop { module: 0 },
        Step::Unload { module: 0 },
        Step::Note(data),
        Step::SendTo { peer, from: 1, len: 2 },
        Step::ReceiveFrom { peer, to: 1, len: 2 },
    ]
}

fn replies() -> Vec<Vec<u8>> {
    let done = Reply::Done { output: Bytes(b""), downloaded: Bytes(&[9; 8]), result: Ok(Answer::Number(1)) };
    [Reply::Bulk, Reply::Reached, done].map(|reply| encoded(&[reply])).into()
}

/// How a server ends when it is sent these requests.
fn serve(frames: &[Vec<u8>]) -> String {
    let server = Server::new(Service::of(Arc::new(Lenient(MemoryDevice::new(0, true).info().clone()))));
    let Err(error) = Session::new(&server, Script::channel(frames), CRASH_RECORD.activity()).unwrap().run();
    error.to_string()
}

/// Downloads into the middle of a buffer, and says whether the server's `frames` were accepted.
fn take_replies(frames: Vec<Vec<u8>>) -> Result<()> {
    let (device, mut buffer) = (client(move || Ok(Script::channel(&frames))), vec![0; 3 * INLINE]);
    let (small, large) = buffer[8..].split_at_mut(8);
    let mut queue = device.queue().unwrap();
    // SAFETY: the buffer outlives the `finish`.
    unsafe { queue.transfer(&[download(small, DeviceAddr(1)), download(&mut large[..2 * INLINE], DeviceAddr(1))]) }?;
    let outcome = queue.record().and_then(|event| queue.wait(event)).and(queue.finish());
    assert!(buffer[..8] == [0; 8] && buffer[16 + 2 * INLINE..] == [0; INLINE - 16]);
    outcome
}

#[test]
fn the_encoding_changes_only_with_the_protocols_number() {
    let orders =
        [ControlMessage::List { kind: "cpu" }, ControlMessage::Open { device: 1, channel: 2 }, ControlMessage::Close];
    let bytes = [encoded(&every_step()), replies().concat(), encoded(&orders)].concat();
    let digest = bytes.iter().fold(0_u32, |digest, &byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
    assert_eq!((wire::version().rsplit(' ').next(), digest), (Some("2"), 440658921));
}

#[test]
fn the_messages_that_are_damaged_below_are_sound() {
    let steps = every_step();
    assert_eq!(serve(&[encoded(&steps[..steps.len() - 2])]), "the script has ended");
    assert_eq!(take_replies(replies()), Ok(()));
}

#[test]
fn a_message_that_is_cut_short_is_called_malformed() {
    for frame in every_step().into_iter().map(|step| encoded(&[step])) {
        (1..frame.len()).for_each(|len| assert!(serve(&[frame[..len].to_vec()]).contains("malformed"), "{frame:?}"));
    }
    for len in 0..replies()[2].len() {
        let mut frames = replies();
        frames[2].truncate(len);
        assert!(take_replies(frames).unwrap_err().to_string().contains("malformed"));
    }
}

/// `frame` with a few bytes replaced by noise, by small numbers or by a huge one.
fn damaged(frame: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let noise = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..4),
        prop::collection::vec(0..32_u8, 1),
        Just(encoded(&[u64::MAX])),
        Just(encoded(&[1_u64 << 40])),
    ];
    prop::collection::vec((any::<prop::sample::Index>(), noise), 0..4).prop_map(move |edits| {
        edits.into_iter().fold(frame.clone(), |mut frame, (place, noise)| {
            let at = place.index(frame.len() + 1);
            frame.splice(at..frame.len().min(at + 1), noise);
            frame
        })
    })
}

// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer run of these.
fn fuzzing() -> ProptestConfig {
    let given = |name| std::env::var_os(name).is_some();
    let usual = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let cases = if given("PROPTEST_CASES") { usual.cases } else { 3000 };
    ProptestConfig {
        cases,
        rng_seed: if given("PROPTEST_RNG_SEED") { usual.rng_seed } else { RngSeed::Fixed(1) },
        ..usual
    }
}

proptest! {
    #![proptest_config(fuzzing())]

    #[test]
    fn fuzz_the_server(frame in damaged(encoded(&every_step()))) {
        let error = serve(&[frame]);
        prop_assert!(error.contains("malformed") || error == "the script has ended", "{error}");
    }

    #[test]
    fn fuzz_the_client(frames in Vec::from_iter(replies().into_iter().map(damaged))) {
        // The last is not read if damage has turned the second into an end.
        let is_whole = frames[..2].iter().all(|frame| wire::only::<Reply<'_>>(frame).is_ok());
        prop_assert!(take_replies(frames).is_err() || is_whole);
    }

    #[test]
    fn fuzz_the_decoder(frame in prop::collection::vec(prop_oneof![0..32_u8, any::<u8>()], 0..24)) {
        // What is accepted must mean the same when it is sent again.
        macro_rules! try_as {
            ($($message:ty),*) => {$(
                match wire::only::<$message>(&frame) {
                    Ok(message) => {
                        let again = encoded(std::slice::from_ref(&message));
                        prop_assert_eq!(wire::only::<$message>(&again), Ok(message));
                    }
                    Err(error) => prop_assert!(error.to_string().contains("malformed")),
                }
            )*};
        }
        try_as!(Step<'_>, Reply<'_>, ControlMessage<'_>, Offers);
    }
}
