//! The safe API on CPU devices.

mod support;

use std::sync::LazyLock;

use ferry::{Argument, Device, ErrorKind, Kernel, Launch, Motion};

const KERNELS: &str = r#"
    static mut CALLS: u64 = 0;

    #[unsafe(no_mangle)]
    pub unsafe extern "C" fn add(n: usize, from: *const u64, to: *mut u64) {
        (0..n).for_each(|i| unsafe { *to.add(i) += *from.add(i) });
    }

    #[unsafe(no_mangle)]
    pub unsafe extern "C" fn echo(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, g: u64, to: *mut [u64; 7]) {
        unsafe { *to = [a, b, c, d, e, f, g] };
    }

    #[unsafe(no_mangle)]
    pub unsafe extern "C" fn double(&[value, to, _environment]: &[&u64; 3]) {
        unsafe { *(*to as *mut u64) = 2 * value };
    }

    #[unsafe(no_mangle)]
    pub unsafe extern "C" fn count(to: *mut u64) {
        unsafe { (CALLS += 1, *to = CALLS) };
    }
"#;

static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| support::build_cdylib(KERNELS));

fn cpu(index: usize) -> Device {
    ferry::devices().unwrap().into_iter().filter(|device| device.can_run(&IMAGE)).nth(index).unwrap()
}

fn kernel(name: &str) -> Kernel {
    cpu(0).load(&IMAGE).unwrap().kernel(name).unwrap()
}

fn run(kernel: &Kernel, arguments: &[&dyn Argument]) {
    // SAFETY: each test passes what its kernel takes.
    unsafe { kernel.launch(Launch::new(), arguments) }.unwrap();
}

fn echo(launch: Launch, arguments: &[&dyn Argument]) -> [u64; 7] {
    let mut words = [0; 7];
    let to = cpu(0).map_mut(&mut words, Motion::From).unwrap();
    // SAFETY: each test passes seven words before this one.
    unsafe { kernel("echo").launch(launch, &[arguments, &[&to]].concat()) }.unwrap();
    to.unmap().unwrap();
    words
}

#[test]
fn each_motion_copies_what_it_says() {
    let (device, add) = (cpu(0), kernel("add"));
    let ones = device.map(&[1_u64; 2]).unwrap();
    for (motion, on_device, at_end) in
        [(Motion::To, 6, 5), (Motion::From, 1, 1), (Motion::ToFrom, 6, 6), (Motion::Alloc, 1, 5)]
    {
        let mut values = [5_u64; 2];
        let mut mapped = device.map_mut(&mut values, motion).unwrap();
        run(&add, &[&2_usize, &ones, &mapped]);
        assert_eq!(mapped.host(), [5, 5]);
        mapped.update_host(..1).unwrap();
        drop(mapped);
        assert_eq!(values, [on_device, at_end], "{motion:?}");
    }
}

#[test]
fn scalars_travel_as_words() {
    let words = echo(Launch::new(), &[&-2_i8, &200_u8, &-3_i32, &u64::MAX, &1.5_f32, &-0.25_f64, &true]);
    let (single, double) = (1.5_f32.to_bits().into(), (-0.25_f64).to_bits());
    assert_eq!(words, [(-2_i64).cast_unsigned(), 200, (-3_i64).cast_unsigned(), u64::MAX, single, double, 1]);
    assert_eq!(echo(Launch::new().with_environment(), &[&1, &2, &3, &4, &5, &6])[1..], [1, 2, 3, 4, 5, 6]);
}

#[test]
fn a_kernel_may_take_one_array_of_its_arguments() {
    let mut result = [0_u64];
    let to = cpu(0).map_mut(&mut result, Motion::From).unwrap();
    // SAFETY: the kernel takes a value, and room for one.
    unsafe { kernel("double").launch(Launch::new().with_argument_array(), &[&21_u64, &to]) }.unwrap();
    to.unmap().unwrap();
    assert_eq!(result, [42]);
}

#[test]
fn device_addresses_are_aligned_and_their_own() {
    #[derive(Clone, Copy)]
    #[repr(C, align(8192))]
    struct Pages([u8; 8192]);
    // SAFETY: it is only bytes, with no padding.
    unsafe impl bytemuck::Zeroable for Pages {}
    // SAFETY: as above.
    unsafe impl ferry::Pod for Pages {}

    let (device, pages) = (cpu(0), [Pages([1; 8192])]);
    let (first, second, empty) =
        (device.map(&pages).unwrap(), device.map(&pages).unwrap(), device.map(&pages[..0]).unwrap());
    let [first, second, empty, ..] = echo(Launch::new(), &[&first, &second, &empty, &0, &0, &0, &0]);
    assert!([first, second, empty].iter().all(|&address| address != 0 && address % 8192 == 0));
    assert!(first != second && first != pages.as_ptr().addr() as u64);
}

#[test]
fn a_forgotten_guard_leaves_nothing_at_its_address() {
    let (device, mut values) = (cpu(0), [1_u64; 8]);
    std::mem::forget(device.map_mut(&mut values[2..6], Motion::ToFrom).unwrap());
    values.fill(2);
    for range in [2..6, 0..4, 0..8] {
        let mut again = device.map_mut(&mut values[range], Motion::ToFrom).unwrap();
        again.host_mut().fill(0);
        again.unmap().unwrap();
        assert_eq!(values, [2; 8]);
    }
}

#[test]
fn memory_that_is_not_copied_in_shows_nothing_of_its_past() {
    for len in [1, 100, 1 << 18] {
        let mut values = vec![u64::MAX; len];
        drop(cpu(1).map(&values).unwrap());
        cpu(1).map_mut(&mut values, Motion::From).unwrap().unmap().unwrap();
        assert!(values.iter().all(|&value| value == 0));
    }
}

#[test]
fn threads_share_a_kernel_and_map_overlapping_slices() {
    let (device, add, steps) = (cpu(0), kernel("add"), Vec::from_iter(0..64_u64));
    let (shared, mut sums) = (device.map(&[1_u64; 8]).unwrap(), [0_u64; 64]);
    std::thread::scope(|scope| {
        for (thread, sums) in sums.chunks_mut(8).enumerate() {
            // The guard is made on one thread, and dropped on another.
            let (sums, device, add, steps, shared) =
                (device.map_mut(sums, Motion::From).unwrap(), &device, &add, &steps, &shared);
            scope.spawn(move || {
                for _ in 0..100 {
                    run(add, &[&8_usize, &device.map(&steps[thread..thread + 32]).unwrap(), &sums]);
                    run(add, &[&8_usize, shared, &sums]);
                }
            });
        }
    });
    assert_eq!(sums, std::array::from_fn(|index| 100 * (index / 8 + index % 8 + 1) as u64));
}

#[test]
fn each_load_has_its_own_variables_for_as_long_as_its_kernels_live() {
    let (first, second, mut calls) = (kernel("count"), kernel("count"), [0_u64]);
    let mut mapped = cpu(0).map_mut(&mut calls, Motion::Alloc).unwrap();
    let seen = [&first, &first.clone(), &second, &first].map(|kernel| {
        run(kernel, &[&mapped]);
        mapped.update_host(..).unwrap();
        mapped.host()[0]
    });
    assert_eq!(seen, [1, 2, 1, 3]);
}

#[test]
fn no_code_of_an_image_runs_before_a_launch() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("constructed");
    let image = support::build_cdylib(&format!(
        r#"
        unsafe extern "C" {{ fn mkdir(path: *const core::ffi::c_char, mode: u32) -> i32; }}
        extern "C" fn construct() {{ unsafe {{ mkdir(c{trace:?}.as_ptr(), 0o700) }}; }}
        #[used] #[unsafe(link_section = ".init_array")] static CONSTRUCT: extern "C" fn() = construct;
        #[unsafe(no_mangle)] pub extern "C" fn nothing() {{}}
        "#
    ));
    let nothing = cpu(0).load(&image).unwrap().kernel("nothing").unwrap();
    assert!(!trace.exists());
    run(&nothing, &[]);
    assert!(trace.exists());
}

#[test]
fn bad_images_and_names_are_refused() {
    let ptx = b".version 7.0\n.target sm_70\n";
    assert!(!cpu(0).can_run(ptx));
    for bytes in [&b""[..], b"fn main() {}", ptx, &IMAGE[..100], &IMAGE[..IMAGE.len() - 1]] {
        assert_eq!(cpu(0).load(bytes).unwrap_err().kind(), ErrorKind::Image);
    }
    for name in ["", "ad", "add\0", "CALLS"] {
        let error = cpu(0).load(&IMAGE).unwrap().kernel(name).unwrap_err();
        assert!(error.kind() == ErrorKind::Image && error.to_string().contains(&format!("{name:?}")), "{error}");
    }
}

#[test]
fn a_mapping_of_another_device_is_refused() {
    let elsewhere = cpu(1).map(&[0_u64]).unwrap();
    // SAFETY: this is what the kernel takes.
    let error = unsafe { kernel("count").launch(Launch::new(), &[&elsewhere]) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(error.to_string(), r#"the argument at index 0 is mapped on CPU-1, but "count" is on CPU-0"#);
}

#[test]
fn a_range_outside_the_slice_is_refused() {
    let mut values = [1_u8; 4];
    let mut mapped = cpu(0).map_mut(&mut values, Motion::Alloc).unwrap();
    assert_eq!(mapped.update_host(2..5).unwrap_err().to_string(), "the range 2..5 is not inside a slice of 4 elements");
    assert_eq!(mapped.update_device(..=usize::MAX).unwrap_err().kind(), ErrorKind::InvalidArgument);
    mapped.update_host(4..).unwrap();
    assert_eq!(mapped.host(), [1; 4]);
}

#[test]
fn every_handle_can_be_shared_between_threads_and_printed() {
    fn shown(handle: &(impl Send + Sync + std::fmt::Debug)) -> String {
        format!("{handle:?}")
    }
    let (device, mut values) = (cpu(0), [0_u8; 1000]);
    assert_eq!(shown(&device.map(&values).unwrap()), r#"Mapped { device: Device("CPU-0"), len: 1000, .. }"#);
    assert!(shown(&device.map_mut(&mut values, Motion::To).unwrap()).starts_with("MappedMut {"));
    assert!(shown(&kernel("add")).contains("add") && shown(&device.load(b"")).contains("Image"));
}
