//! What may change while a directive has a cached plan.

use ferry_core::ConstructKind::{Enter, Exit, Target};
use ferry_device::DeviceAddr;
use ferry_device::testing::MemoryDevice;
use ferry_model::HostAddr;
use ferry_model::MapFlags;

use crate::directive::{DECODED, Directive, Worker, environment};

const WORD: usize = size_of::<u64>();

fn add(device: &MemoryDevice, arguments: &[u64]) {
    let word = u64::from_le_bytes(device.read(DeviceAddr(arguments[0]), WORD).try_into().unwrap());
    device.write(DeviceAddr(arguments[0]), &(word + arguments[1]).to_le_bytes());
}

#[test]
fn a_cached_plan_takes_new_values_and_ends_with_its_resident_data() {
    let mut sum = 0_u64;
    let whole = |flags| Directive::default().section(HostAddr::of(&raw mut sum), WORD, flags);
    let [to, from, both] =
        [MapFlags::TO, MapFlags::FROM, MapFlags::TO | MapFlags::FROM | MapFlags::ARGUMENT].map(whole);
    let mut worker = Worker::new(&environment(MemoryDevice::new(1 << 20, true), None), MemoryDevice::kernel(add));
    // SAFETY: the directives name only `sum`.
    let mut run = |kind, directive: &Directive| unsafe { worker.run(kind, directive) }.unwrap();
    let adding = |value| both.clone().literal(value);
    run(Enter, &to);
    (1..=8).for_each(|value| run(Target, &adding(value)));
    run(Exit, &from);
    (9..=16).for_each(|value| run(Target, &adding(value)));
    assert_eq!(sum, (1..=16).sum());
}

#[test]
fn a_plan_outlasts_data_that_is_mapped_anew_for_each_step() {
    let (mut sum, mut other) = (0_u64, 0_u64);
    let whole = |flags| Directive::default().section(HostAddr::of(&raw mut sum), WORD, flags);
    let [to, from, add_one] = [MapFlags::TO, MapFlags::FROM, MapFlags::ARGUMENT].map(whole);
    let (add_one, other) =
        (add_one.literal(1), Directive::default().section(HostAddr::of(&raw mut other), WORD, MapFlags::TO));
    let mut worker = Worker::new(&environment(MemoryDevice::new(1 << 20, true), None), MemoryDevice::kernel(add));
    // SAFETY: the directives name only `sum` and `other`.
    let mut run = |kind, directive: &Directive| unsafe { worker.run(kind, directive) }.unwrap();
    let mut decided = 0;
    for step in 0..20 {
        // In every other step, `other` takes the row and the device address that `sum` had.
        (0..step % 2).for_each(|_| run(Enter, &other));
        run(Enter, &to);
        let before = DECODED.get();
        run(Target, &add_one);
        decided += DECODED.get() - before;
        run(Exit, &from);
        run(Exit, &other);
    }
    assert_eq!((sum, decided), (20, 3));
}

#[test]
fn the_last_counted_detachment_restores_the_pointer() {
    let mut target = 0_u64;
    let mut pointer = HostAddr::of(&raw mut target);
    let (begin, slot, device) = (pointer, HostAddr::of(&raw mut pointer), MemoryDevice::new(1 << 20, false));
    let mut worker = Worker::new(&environment(device.clone(), None), MemoryDevice::kernel(add));
    let mut pointer_after = |kind, directive: &Directive| {
        // SAFETY: the directives name only `target` and `pointer`.
        unsafe { worker.run(kind, directive) }.unwrap();
        let mappings = worker.environment.mappings();
        let copy_of = |host| mappings.iter().find(|it| it.host.begin == host).unwrap().device;
        let word = u64::from_le_bytes(device.read(copy_of(slot), WORD).try_into().unwrap());
        [("host", begin.0 as u64), ("device", copy_of(begin).0)].iter().find(|it| it.1 == word).unwrap().0
    };
    let both = Directive::default().section(slot, WORD, MapFlags::TO).section(begin, WORD, MapFlags::TO);
    let counted = Directive::default().attach(slot, begin, MapFlags::COUNTED);
    assert_eq!(pointer_after(Enter, &both), "host");
    let seen = [Enter, Enter, Exit, Exit, Exit].map(|kind| pointer_after(kind, &counted));
    assert_eq!(seen, ["device", "device", "device", "host", "host"]);
}
