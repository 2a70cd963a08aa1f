//! Passes the core's events on to the agent.

#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use ferry_check_wire::{Call, Directive, Global, HostCall, Site, Span};
use ferry_core::{ConstructKind, Event, Fault, Lifetime, MappingView, Observer, Outcome, Routine};
use ferry_device::DeviceNum;
use ferry_model::{Image, Location, Role};

use crate::agent;
use crate::construct::{self, Construct, span};
use crate::device::CheckedDevice;
use crate::link::Link;

/// The `declare target` variables of one image on one device.
struct Declarations {
    link: Arc<Link>,
    /// The thread that loads the image, and then the image's address.
    loader: Option<ThreadId>,
    image: usize,
    globals: Vec<Global>,
}

#[derive(Default)]
pub struct Probe {
    declarations: Mutex<Vec<Declarations>>,
    /// The kernels that have run.
    kernels: Mutex<BTreeSet<String>>,
}

impl Observer for Probe {
    fn observe(&self, number: DeviceNum, location: Location, event: Event<'_>) {
        let device = number.index();
        match event {
            Event::Begin(kind, construct) => {
                _ = agent::call(&Call::Enter);
                let construct = Construct::new(kind, construct.items, location);
                construct
                    .aliased()
                    .into_iter()
                    .for_each(|(first, second)| agent::tell(HostCall::Aliased { first, second }));
                construct::set(Some(construct));
            }
            Event::End(..) => {
                for (host, site) in construct::with(|construct| construct.rejected()).unwrap_or_default() {
                    agent::tell(HostCall::Rejected { device, host: span(host), site });
                }
                construct::set(None);
                _ = agent::call(&Call::Leave);
            }
            Event::Created(mapping) => _ = construct::with(|construct| created(device, construct, &mapping)),
            Event::Found(mapping) => _ = construct::with(|construct| found(device, construct, &mapping)),
            Event::Absent(item) => {
                construct::with(|construct| match construct.kind {
                    ConstructKind::Update if item.role != Role::Pointer && !construct.is_descriptor(item) => {
                        agent::tell(HostCall::UpdateNotMapped { item: construct.site_of_item(item), mapped: None });
                    }
                    _ => construct.note_absent(item),
                });
            }
            Event::Launch { kernel, .. } => _ = construct::with(|construct| self.launching(construct, kernel)),
            Event::Warning(warning) => {
                if let Fault::UpdatePastMapping { wanted, mapped } = warning.fault() {
                    let [item, mapped] = [wanted, mapped].map(|it| construct::site(it, location.is_fortran()));
                    agent::tell(HostCall::UpdateNotMapped { item, mapped: Some(mapped) });
                }
            }
            Event::Return(Routine::Allocate { len }, Outcome::Allocated(address)) => {
                agent::tell(HostCall::TargetAlloc { device, block: Span::new(address.0 as usize, len) });
            }
            Event::Call(Routine::Free(address)) => {
                agent::tell(HostCall::Freeing { device, address: address.0 as usize })
            }
            Event::BadFree(address) => agent::tell(HostCall::BadFree { device, address: address.0 as usize }),
            Event::Loading(environment) => {
                let checked = (environment.device() as &dyn Any).downcast_ref::<CheckedDevice>();
                let (loader, globals) = (Some(thread::current().id()), Vec::new());
                self.lock().extend(checked.map(|it| Declarations {
                    link: Arc::clone(&it.link),
                    loader,
                    image: 0,
                    globals,
                }));
            }
            Event::Declared { name, host, device: address } => self.declared(name, span(host), address.0 as usize),
            Event::Loaded(image) => self.loaded(device, image),
            Event::Unloaded(image) => self.unloaded(device, image),
            _ => {}
        }
    }
}

fn created(device: usize, construct: &mut Construct, mapping: &MappingView) {
    let lifetime = match mapping.lifetime {
        Lifetime::Region => ferry_check_wire::Lifetime::Region,
        _ => ferry_check_wire::Lifetime::Data,
    };
    let (address, names) = (mapping.device.0 as usize, construct.names_of_mapping(mapping));
    construct.launch.iter_mut().for_each(|launch| launch.mappings.push(address));
    agent::tell(HostCall::Mapped { device, host: span(mapping.host), address, lifetime, names });
}

fn found(device: usize, construct: &mut Construct, mapping: &MappingView) {
    let Some(launch) = construct.launch.as_mut().filter(|_| construct.kind != ConstructKind::Exit) else { return };
    let address = mapping.device.0 as usize;
    let is_others = mapping.lifetime == Lifetime::Data
        || mapping.lifetime == Lifetime::Region && !launch.mappings.contains(&address);
    launch.mappings.push(address);
    if is_others {
        agent::tell(HostCall::Found { device, host: mapping.host.begin.0, at: construct.at.clone() });
    }
}

impl Probe {
    fn lock(&self) -> std::sync::MutexGuard<'_, Vec<Declarations>> {
        self.declarations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn launching(&self, construct: &mut Construct, kernel: &str) {
        construct.note_kernel(kernel);
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if !kernels.contains(kernel) {
            kernels.insert(kernel.into());
            construct.region().into_iter().for_each(|region| agent::tell(HostCall::Region(region)));
        }
    }

    fn with_loading<T>(&self, body: impl FnOnce(&mut Declarations) -> T) -> Option<T> {
        self.lock().iter_mut().rfind(|it| it.loader == Some(thread::current().id())).map(body)
    }

    fn declared(&self, symbol: &CStr, host: Span, address: usize) {
        let symbol = symbol.to_string_lossy();
        if !symbol.contains("_decl_tgt_ref_ptr") {
            let name = ferry_symbols::unqualified(&symbol);
            let (clause, fortran) = (format!("declare target({name})"), ferry_symbols::is_fortran(&symbol));
            let site =
                Site { directive: Directive::Declare, clause, expression: Some(name), fortran, ..Site::default() };
            self.with_loading(|loading| loading.globals.push(Global { host, address, site }));
        }
    }

    fn loaded(&self, device: usize, image: &Image<'_>) {
        let finish = |loading: &mut Declarations| {
            (loading.loader, loading.image) = (None, image.bytes.as_ptr().addr());
            (Arc::clone(&loading.link), loading.globals.clone())
        };
        let Some((link, globals)) = self.with_loading(finish) else { return };
        let hosts = globals.iter().map(|global| global.host.begin).collect();
        if link.order(HostCall::Declare { device, globals }).is_ok() {
            agent::tell(HostCall::Declared { device, hosts });
        }
    }

    fn unloaded(&self, device: usize, image: &Image<'_>) {
        let is_it = |it: &mut Declarations| (it.link.index, it.image) == (device, image.bytes.as_ptr().addr());
        let unloaded: Vec<_> = self.lock().extract_if(.., is_it).collect();
        for Declarations { link, globals, .. } in unloaded.into_iter().filter(|it| !it.globals.is_empty()) {
            _ = link
                .order(HostCall::Undeclare { device, hosts: globals.iter().map(|global| global.host.begin).collect() });
        }
    }
}
