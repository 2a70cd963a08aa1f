//! The client and the server in one process, over real rings.

mod malformed;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferry_device::testing::{MemoryDevice, suite};
use ferry_device::{Device, DeviceAddr, DeviceError, Op, Queue, Result};
use ferry_model::HostAddr;

use crate::channel::{Channel, Link};
use crate::client::{Fit, RemoteDevice};
use crate::isolated::ring::{Peer, RingChannel, Rings};
use crate::process::{CrashRecord, Shared, create_shared};
use crate::server::{Server, Service};
use crate::wire::{FULL, INLINE};

// SAFETY: it holds nothing but atomic integers and bytes.
unsafe impl Shared for Rings {}

static CRASH_RECORD: std::sync::LazyLock<&CrashRecord> = std::sync::LazyLock::new(|| create_shared().unwrap().0);

struct Immortal;

impl Peer for Immortal {
    fn is_gone(&self) -> bool {
        false
    }

    fn why_gone(&self) -> DeviceError {
        unreachable!()
    }
}

impl<F: Fn() -> Result<Box<dyn Channel>> + Send + Sync> Link for F {
    fn name(&self) -> &str {
        "server"
    }

    fn open(&self) -> Result<Box<dyn Channel>> {
        self()
    }
}

fn client(link: impl Link + 'static) -> RemoteDevice {
    RemoteDevice::new(Box::new(link), MemoryDevice::new(1 << 30, true).info().clone(), Vec::new(), Fit::Ask)
}

fn served(service: Service) -> RemoteDevice {
    let server = Server::new(service);
    client(move || -> Result<Box<dyn Channel>> {
        let rings = create_shared().unwrap().0;
        server.serve(Box::new(RingChannel::for_child(rings, Immortal)), CRASH_RECORD.activity()).unwrap();
        Ok(Box::new(RingChannel::for_host(rings, Immortal)))
    })
}

fn apply(queue: &mut dyn Queue, batches: &[&[Op]]) -> Result<()> {
    // SAFETY: the tests pass ranges of live blocks, and of buffers that outlive this call.
    batches.iter().try_for_each(|batch| unsafe { queue.transfer(batch) }).and(queue.finish())
}

fn upload(to: DeviceAddr, data: &[u8]) -> Op {
    Op::Upload { to, from: HostAddr::of(data), len: data.len() }
}

fn download(data: &mut [u8], from: DeviceAddr) -> Op {
    Op::Download { to: HostAddr::of(data.as_mut_ptr()), from, len: data.len() }
}

#[test]
fn a_served_device_passes_the_suite() {
    for synchronous in [true, false] {
        suite::run(&served(Service::of(Arc::new(MemoryDevice::new(1 << 30, synchronous)))));
    }
}

#[test]
fn an_upload_reads_what_an_earlier_download_wrote() {
    let device = served(Service::of(Arc::new(MemoryDevice::new(1 << 30, false))));
    for len in [8, 3 << 20] {
        let (block, mut buffer, mut back) = (device.allocate(2 * len, 16).unwrap(), vec![0; len], vec![0; len]);
        let fill = Op::Fill { to: block, byte: 5, len };
        let ops = [fill, download(&mut buffer, block), upload(block + len, &buffer), download(&mut back, block + len)];
        apply(&mut *device.queue().unwrap(), &ops.each_ref().map(std::slice::from_ref)).unwrap();
        assert!(back == vec![5; len]);
    }
}

#[test]
fn a_batch_may_be_larger_than_a_frame() {
    let (device, len) = (served(Service::of(Arc::new(MemoryDevice::new(1 << 30, false)))), 2 * FULL + 3 * INLINE);
    let (block, mut data, mut back) = (device.allocate(len, 16).unwrap(), vec![0; len], vec![0; len]);
    data.chunks_mut(INLINE).enumerate().for_each(|(index, part)| part.fill(index as u8));
    let places = || (0..).map(|index| block + index * INLINE);
    let uploads: Vec<_> = data.chunks(INLINE).zip(places()).map(|(part, at)| upload(at, part)).collect();
    let downloads: Vec<_> = back.chunks_mut(INLINE).zip(places()).map(|(part, at)| download(part, at)).collect();
    apply(&mut *device.queue().unwrap(), &[&uploads, &downloads]).unwrap();
    assert!(back == data);
}

#[test]
fn a_failure_of_the_device_leaves_both_sides_in_step() {
    let memory = MemoryDevice::new(1 << 30, true);
    let (device, data, mut back) = (served(Service::of(Arc::new(memory.clone()))), vec![3; 5 << 20], vec![0; 5 << 20]);
    let (block, mut queue) = (device.allocate(data.len(), 16).unwrap(), device.queue().unwrap());
    let batches: [&[Op]; 3] = [&[upload(block, &data[..9])], &[upload(block, &data)], &[download(&mut back, block)]];
    let outcomes = (1..12).map(|nth| {
        memory.fail_call(nth);
        apply(&mut *queue, &batches).map_err(|error| error.to_string())
    });
    let outcomes: Vec<_> = outcomes.collect();
    assert!(outcomes[..5].iter().all(|it| *it == Err("server: injected failure".into())), "{outcomes:?}");
    memory.fail_call(0);
    back.fill(0);
    apply(&mut *queue, &batches).unwrap();
    assert!(back == data);
}

#[test]
fn notes_come_before_the_work_that_follows_them() {
    let total = AtomicUsize::new(0);
    let notes = Box::new(move |note: &[u8]| vec![total.fetch_add(note[0].into(), Relaxed) as u8]);
    let device = served(Service { notes: Some(notes), ..Service::of(Arc::new(MemoryDevice::new(1 << 20, true))) });
    device.tell(&[2]);
    device.allocate(8, 16).unwrap();
    device.tell(&[3]);
    assert_eq!(device.ask(&[0]), Ok(vec![5]));
}

#[test]
fn a_copy_between_servers_that_cannot_start_keeps_no_channel() {
    let opened = Arc::new(AtomicUsize::new(0));
    // Whichever device is asked first has a channel, and the other has none.
    let [first, second] = [(); 2].map(|()| {
        let opened = Arc::clone(&opened);
        client(move || -> Result<Box<dyn Channel>> {
            match opened.fetch_add(1, Relaxed) {
                0 => Ok(Box::new(RingChannel::for_host(create_shared().unwrap().0, Immortal))),
                _ => Err(DeviceError::new("cannot start")),
            }
        })
    });
    for _ in 0..2 {
        // SAFETY: nothing is copied.
        assert!(unsafe { first.fetch(DeviceAddr(1), &second, DeviceAddr(1), 1) }.is_err());
    }
    assert_eq!(opened.load(Relaxed), 3, "the second copy uses the first's channel again");
}
