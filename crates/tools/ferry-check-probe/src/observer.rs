//! Passes the core's events on to the agent.

#![forbid(unsafe_code)]

use std::any::Any;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use ferry_check_wire::{Call, Global, Site, Span};
use ferry_core::{ConstructKind, Event, Fault, Lifetime, MappingView, Observer, Outcome, Routine};
use ferry_device::DeviceNum;
use ferry_model::{HostRange, Image, Location, Role};

use crate::agent;
use crate::construct::{self, Construct};
use crate::device::{CheckedDevice, Link};

/// The `declare target` variables of one image on one device.
struct Declarations {
    link: Arc<Link>,
    /// The thread that loads the image, and then the image's address.
    loader: Option<ThreadId>,
    image: usize,
    globals: Vec<Global>,
}

#[derive(Default)]
pub struct Probe(Mutex<Vec<Declarations>>);

pub fn span(range: HostRange) -> Span {
    Span::new(range.begin.0, range.len())
}

impl Observer for Probe {
    fn observe(&self, number: DeviceNum, location: Location, event: Event<'_>) {
        let device = number.index();
        match event {
            Event::Begin(kind, construct) => {
                agent::tell(&Call::Enter);
                let construct = Construct::new(kind, construct.items, location);
                construct
                    .aliased()
                    .into_iter()
                    .for_each(|(first, second)| agent::tell(&Call::Aliased { first, second }));
                construct::set(Some(construct));
            }
            Event::End(..) => {
                for (host, site) in construct::with(|construct| construct.rejected()).unwrap_or_default() {
                    agent::tell(&Call::Rejected { host: span(host), site });
                }
                construct::set(None);
                agent::tell(&Call::Leave);
            }
            Event::Created(mapping) => _ = construct::with(|construct| created(device, construct, &mapping)),
            Event::Found(mapping) => _ = construct::with(|construct| found(device, construct, &mapping)),
            Event::Absent(item) => {
                construct::with(|construct| match construct.kind {
                    ConstructKind::Update if item.role != Role::Pointer => {
                        agent::tell(&Call::UpdateNotMapped { item: construct.site_of_item(item), mapped: None });
                    }
                    _ => construct.note_absent(item),
                });
            }
            Event::Launch { kernel, .. } => _ = construct::with(|construct| construct.note_kernel(kernel)),
            Event::Warning(warning) => {
                if let Fault::UpdatePastMapping { wanted, mapped } = warning.fault() {
                    let [item, mapped] = [wanted, mapped].map(|it| construct::site(it, location.is_fortran()));
                    agent::tell(&Call::UpdateNotMapped { item, mapped: Some(mapped) });
                }
            }
            Event::Return(Routine::Allocate { len }, Outcome::Allocated(address)) => {
                agent::tell(&Call::TargetAlloc { device, block: Span::new(address.0 as usize, len) });
            }
            Event::Call(Routine::Free(address)) => agent::tell(&Call::Freeing { device, address: address.0 as usize }),
            Event::BadFree(address) => agent::tell(&Call::BadFree { device, address: address.0 as usize }),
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
    let (address, site) = (mapping.device.0 as usize, construct.site_of_mapping(mapping));
    construct.launch.iter_mut().for_each(|launch| launch.mappings.push(address));
    agent::tell(&Call::Mapped { device, host: span(mapping.host), address, lifetime, site });
}

fn found(device: usize, construct: &mut Construct, mapping: &MappingView) {
    let Some(launch) = construct.launch.as_mut().filter(|_| construct.kind != ConstructKind::Exit) else { return };
    launch.mappings.push(mapping.device.0 as usize);
    if mapping.lifetime == Lifetime::Data {
        agent::tell(&Call::Found { device, host: mapping.host.begin.0, at: construct.at.clone() });
    }
}

impl Probe {
    fn lock(&self) -> std::sync::MutexGuard<'_, Vec<Declarations>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_loading<T>(&self, body: impl FnOnce(&mut Declarations) -> T) -> Option<T> {
        self.lock().iter_mut().rfind(|it| it.loader == Some(thread::current().id())).map(body)
    }

    fn declared(&self, symbol: &CStr, host: Span, address: usize) {
        let symbol = symbol.to_string_lossy();
        if !symbol.contains("_decl_tgt_ref_ptr") {
            let name = plain_name(&symbol);
            let (clause, fortran) = (format!("declare target({name})"), symbol.starts_with("_Q"));
            let site = Site { clause, expression: Some(name.into()), at: None, fortran };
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
        if link.order(&Call::Declare { device, globals }).is_ok() {
            agent::tell(&Call::Declared { device, hosts });
        }
    }

    fn unloaded(&self, device: usize, image: &Image<'_>) {
        let is_it = |it: &mut Declarations| (it.link.index, it.image) == (device, image.bytes.as_ptr().addr());
        let unloaded: Vec<_> = self.lock().extract_if(.., is_it).collect();
        for Declarations { link, globals, .. } in unloaded.into_iter().filter(|it| !it.globals.is_empty()) {
            _ = link
                .order(&Call::Undeclare { device, hosts: globals.iter().map(|global| global.host.begin).collect() });
        }
    }
}

/// A variable's name without the scopes that C++ and Flang put in its symbol.
fn plain_name(symbol: &str) -> &str {
    if symbol.starts_with("_Q") {
        return symbol.rsplit(|letter: char| letter.is_ascii_uppercase()).next().unwrap_or(symbol);
    }
    let (mut rest, mut name) = (symbol.strip_prefix("_Z").unwrap_or_default(), symbol);
    while let Some(start) = rest.find(|letter: char| letter.is_ascii_digit()) {
        let digits = rest[start..].bytes().take_while(u8::is_ascii_digit).count();
        let parts = rest[start..][..digits].parse().ok().and_then(|len| rest[start + digits..].split_at_checked(len));
        let Some(parts) = parts else { break };
        (name, rest) = parts;
    }
    name
}

#[test]
fn symbols_lose_their_scopes() {
    let symbols = ["table2", "_ZL5table", "_ZN4mesh6level2E", "_QMmeshEgrid_1"];
    assert_eq!(symbols.map(plain_name), ["table2", "table", "level2", "grid_1"]);
}
