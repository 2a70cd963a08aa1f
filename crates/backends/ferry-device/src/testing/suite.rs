//! The memory and transfer behaviour that the core relies on. Each back end's tests call [`run`].

use ferry_model::HostAddr;

use crate::{Device, DeviceAddr, DeviceError, Op, Place, Queue, Rect, Side};

const BLOCK: usize = 12 << 20;

/// # Panics
/// If `device` breaks a rule of the interface.
pub fn run(device: &dyn Device) {
    allocations_are_aligned(device);
    assert_eq!(device.allocate(1 << 60, 16), Err(DeviceError::OutOfMemory));

    let block = device.allocate(BLOCK, 4096).expect("a block");
    let mut bench = Bench { queue: device.queue().expect("a queue"), block };
    bench.round_trips();
    bench.neighbours_are_left_alone();
    bench.hints_change_nothing();
    bench.steps_keep_their_order();
    bench.rectangles();
    assert!(device.connect(device));
    // SAFETY: the queue has finished.
    unsafe { device.release(block, BLOCK, 4096) };
}

fn allocations_are_aligned(device: &dyn Device) {
    let requests = [(1, 16), (100, 64), (5000, 4096), (5000, 4096), (3 << 20, 4096)];
    let blocks = requests.map(|(len, align)| device.allocate(len, align).expect("a block"));
    for (address, (len, align)) in blocks.into_iter().zip(requests) {
        assert_eq!(address.0 % align as u64, 0);
        // SAFETY: nothing has used the block.
        unsafe { device.release(address, len, align) };
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

struct Bench {
    queue: Box<dyn Queue>,
    block: DeviceAddr,
}

impl Bench {
    fn apply(&mut self, batch: &[Op]) {
        // SAFETY: the tests pass ranges of their block and of vectors that outlive this call.
        unsafe { self.queue.transfer(batch) }.and_then(|()| self.queue.finish()).expect("a transfer");
    }

    fn upload(&self, offset: usize, data: &[u8]) -> Op {
        Op::Upload { to: self.block + offset, from: HostAddr::of(data), len: data.len() }
    }

    fn clear(&mut self, len: usize) {
        self.apply(&[Op::Fill { to: self.block, byte: 0, len }]);
    }

    fn read(&mut self, offset: usize, len: usize) -> Vec<u8> {
        let mut data = vec![0xee; len];
        self.apply(&[Op::Download { to: HostAddr::of(data.as_mut_ptr()), from: self.block + offset, len }]);
        data
    }

    fn round_trips(&mut self) {
        for len in [1, 8, 4097, 700_001, BLOCK - 3] {
            let data = pattern(len);
            self.clear(BLOCK);
            self.apply(&[self.upload(3, &data)]);
            assert!(self.read(3, len) == data, "{len} bytes");
        }
    }

    fn neighbours_are_left_alone(&mut self) {
        self.clear(32);
        self.apply(&[self.upload(20, &[3; 2]), self.upload(1, &[1; 2]), Op::Store { to: self.block + 5, word: !0 }]);
        let expected = [&[0, 1, 1, 0, 0][..], &[0xff; 8], &[0; 7], &[3, 3, 0]].concat();
        assert_eq!(self.read(0, 23), expected);

        let mut host = [9_u8; 6];
        let to = HostAddr::of(host.as_mut_ptr());
        let batch = [(0, 1), (4, 20)].map(|(at, from)| Op::Download { to: to + at, from: self.block + from, len: 2 });
        self.apply(&batch);
        assert_eq!(host, [1, 1, 9, 9, 3, 3]);
    }

    fn hints_change_nothing(&mut self) {
        self.clear(64);
        self.apply(&[Op::Store { to: self.block + 8, word: 7 }]);
        let (holds, undefined) =
            (Op::Holds { at: self.block + 8, word: 7 }, Op::Undefined { at: self.block + 32, len: 16 });
        let ones = [1; 8];
        self.apply(&[undefined, self.upload(0, &ones), holds, self.upload(16, &ones), self.upload(40, &ones)]);
        assert_eq!(self.read(0, 32), [ones, 7_u64.to_le_bytes(), ones, [0; 8]].concat());
        assert_eq!(self.read(40, 16), [ones, [0; 8]].concat());
    }

    fn steps_keep_their_order(&mut self) {
        let (data, mut back) = (pattern(100), [0_u8; 100]);
        let batches = [
            self.upload(0, &data),
            Op::Move { to: self.block + 200, from: self.block, len: 100 },
            Op::Fill { to: self.block + 250, byte: 0, len: 50 },
            Op::Download { to: HostAddr::of(back.as_mut_ptr()), from: self.block + 200, len: 100 },
        ];
        for batch in batches {
            // SAFETY: both buffers outlive the `finish` below.
            unsafe { self.queue.transfer(&[batch]) }.expect("a transfer");
            let event = self.queue.record().expect("an event");
            self.queue.wait(event).expect("a wait");
        }
        self.queue.finish().expect("the queue's work");
        assert_eq!((&back[..50], &back[50..]), (&data[..50], &[0; 50][..]));
    }

    fn rectangles(&mut self) {
        for (width, rows, planes) in [(8, 50, 1), (3, 4, 5), (700, 9, 2)] {
            let (row_pitch, packed_plane) = (width + 13, width * rows);
            let device = Side { first: Place::Device(self.block + 5), row_pitch, plane_pitch: row_pitch * rows + 7 };
            let host = |data: *const u8| Side {
                first: Place::Host(HostAddr::of(data)),
                row_pitch: width,
                plane_pitch: packed_plane,
            };
            let (data, mut back) = (pattern(packed_plane * planes), vec![0; packed_plane * planes]);
            let extent = 5 + device.plane_pitch * planes;
            self.clear(extent);
            for (to, from) in [(device, host(data.as_ptr())), (host(back.as_mut_ptr()), device)] {
                // SAFETY: the rectangle lies in the block and in both vectors.
                unsafe { self.queue.copy_rect(&Rect { to, from, width, rows, planes }) }.expect("a rectangle");
                self.queue.finish().expect("a rectangle");
            }
            assert_eq!(back, data);
            let written = self.read(0, extent);
            assert_eq!(written.iter().filter(|&&byte| byte != 0).count(), data.len());
            assert_eq!(written[5 + row_pitch], data[width]);
        }
    }
}
