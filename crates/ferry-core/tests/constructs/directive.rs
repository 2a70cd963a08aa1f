//! The smallest front end: a directive that is its own items, and a thread that runs it.

use std::sync::Arc;

use ferry_core::{ConstructKind, DeviceBinding, Environment, Options, Region, Result};
use ferry_device::pool::PoolLimits;
use ferry_device::{Device, DeviceNum, Kernel};
use ferry_model::{
    Convention, DecodeError, Geometry, HostAddr, HostRange, Item, Items, Location, MapFlags, Role, Signature, Strided,
};

#[derive(Default, Clone)]
pub struct Directive {
    items: Vec<Item>,
    strided: Option<(MapFlags, Strided)>,
}

impl Directive {
    pub fn item(mut self, item: Item) -> Self {
        self.items.push(Item { index: self.items.len() as u32, ..item });
        self
    }

    pub fn section(self, begin: HostAddr, len: usize, flags: MapFlags) -> Self {
        let item = Item::new(HostRange::new(begin, len), flags);
        self.item(if flags.contains(MapFlags::PRIVATE) { Item { role: Role::Private, ..item } } else { item })
    }

    /// A section that starts where the pointer at `slot` points, and attaches that.
    pub fn pointee(self, slot: HostAddr, begin: HostAddr, len: usize, flags: MapFlags) -> Self {
        self.item(Item { slot, ..Item::new(HostRange::new(begin, len), flags) })
    }

    pub fn attach(self, slot: HostAddr, begin: HostAddr, flags: MapFlags) -> Self {
        let item = Item::new(HostRange::new(begin, size_of::<HostAddr>()), flags | MapFlags::ATTACH);
        self.item(Item { role: Role::Attach, slot, ..item })
    }

    pub fn literal(self, value: usize) -> Self {
        self.item(Item { role: Role::Literal, ..Item::new(HostRange::new(HostAddr(value), 0), MapFlags::ARGUMENT) })
    }

    #[cfg(not(feature = "shuttle"))]
    pub fn strided(self, flags: MapFlags, shape: Strided) -> Self {
        Self { strided: Some((flags, shape)), ..self }
    }

    fn rows(&self) -> impl Iterator<Item = [u64; 4]> {
        self.items.iter().map(|&Item { role, flags, base, begin, len, slot, .. }| match role {
            Role::Literal => [0; 4],
            _ => [len << 24 | usize::from(flags.bits()) << 8 | role as usize, base.0, begin.0, slot.0]
                .map(|it| it as u64),
        })
    }
}

#[derive(Clone, Copy)]
struct Call<'a> {
    directive: &'a Directive,
    kind: ConstructKind,
    nowait: bool,
}

// SAFETY: a call is made only by `Worker::run`, of live memory, and a signature has every field that the core reads.
unsafe impl ferry_model::Directive for Call<'_> {
    fn kind(&self) -> ConstructKind {
        self.kind
    }

    fn location(&self) -> Location {
        Location::default()
    }

    fn nowait(&self) -> bool {
        self.nowait
    }

    fn decode(&self, items: &mut Items) -> Result<(), DecodeError> {
        DECODED.with(|count| count.set(count.get() + 1));
        items.extend(self.directive.items.iter().copied());
        if let Some((flags, shape)) = self.directive.strided {
            items.push_strided(Item::new(shape.extent(), flags), shape);
        }
        Ok(())
    }

    fn key(&self) -> u64 {
        self.directive
            .rows()
            .flatten()
            .fold(0, |sum, word| (sum.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn sign(&self, _: &Items, signature: &mut Signature) -> bool {
        signature.extend(self.directive.rows());
        self.directive.strided.is_none()
    }

    fn matches(&self, signature: &Signature) -> bool {
        self.directive.strided.is_none() && self.directive.rows().eq(signature.iter().copied())
    }

    fn literal(&self, index: u32) -> u64 {
        self.directive.items[index as usize].base.0 as u64
    }
}

thread_local! {
    /// The constructs that had no cached plan.
    pub static DECODED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// With `largest` at zero nothing is pooled, so the device sees every allocation and every stale access.
pub fn environment(device: impl Device, largest: Option<usize>) -> Arc<Environment> {
    let options = Options { pool: PoolLimits { largest, idle: None }, ..Options::default() };
    Arc::new(Environment::new(DeviceNum(0), Arc::new(device), options, Arc::default()))
}

pub struct Worker {
    pub environment: Arc<Environment>,
    pub kernel: Kernel,
    pub nowait: bool,
    binding: DeviceBinding,
}

impl Worker {
    pub fn new(environment: &Arc<Environment>, kernel: Kernel) -> Self {
        Self {
            environment: Arc::clone(environment),
            kernel,
            nowait: false,
            binding: DeviceBinding::new(environment).unwrap(),
        }
    }

    /// # Safety
    /// The directive must name live host memory that no reference points to, and have the kernel's arguments.
    pub unsafe fn run(&mut self, kind: ConstructKind, directive: &Directive) -> Result<()> {
        let call = Call { directive, kind, nowait: self.nowait };
        let region =
            Region { kernel: self.kernel, name: c"", geometry: Geometry::default(), convention: Convention::Plain };
        match kind {
            // SAFETY: the directive has the kernel's arguments.
            ConstructKind::Target => unsafe { self.binding.target(call, &region) },
            ConstructKind::Update => self.binding.update(call),
            ConstructKind::Enter => self.binding.enter(&call, |_, _| {}),
            ConstructKind::Exit => self.binding.exit(&call),
        }
    }

    pub fn retire(self) {
        self.binding.retire();
        self.environment.trim();
    }
}
