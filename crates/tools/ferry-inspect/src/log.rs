//! `LIBOMPTARGET_INFO`, and warnings.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferry_core::{
    Construct, ConstructKind, DeviceView, Error, Event, Interest, MappingView, Motion, Observer, Subject,
};
use ferry_device::DeviceNum;
use ferry_model::{Item, Location, MapFlags, Role};

use crate::{Info, print};

/// The observer that prints warnings, and the events that its [`Info`] asks for.
#[derive(Default)]
pub struct Log {
    info: AtomicU32,
    /// The directives that have had their warning. One in a loop gets it once.
    warned: Mutex<HashSet<(Location, std::mem::Discriminant<ferry_core::Fault>)>>,
}

impl Log {
    pub fn info(&self) -> Info {
        Info::from_bits_truncate(self.info.load(Relaxed))
    }

    pub fn set_info(&self, info: Info) {
        self.info.store(info.bits(), Relaxed);
    }

    fn warn(&self, location: Location, warning: &Error) {
        let key = (location, std::mem::discriminant(warning.fault()));
        if ferry_sys::unpoisoned(self.warned.lock()).insert(key) {
            print(format_args!("warning: {warning:#}"));
        }
    }
}

impl Observer for Log {
    fn interest(&self) -> Interest {
        if self.info().is_empty() { Interest::Warnings } else { Interest::Constructs }
    }

    fn observe(&self, device: DeviceNum, location: Location, event: Event<'_>) {
        let wants = |info| self.info().contains(info);
        let text = match event {
            Event::Warning(warning) => return self.warn(location, warning),
            Event::Begin(kind, construct) if wants(Info::ARGUMENTS) => construct_text(kind, construct),
            Event::End(_, environment) if wants(Info::TABLE) => {
                return print(format_args!("{}", table_text(environment)));
            }
            Event::Created(mapping) if wants(Info::MAPPINGS) => format!("created {}", mapping_text(&mapping)),
            Event::Removed(mapping) if wants(Info::MAPPINGS) => format!("removed {}", mapping_text(&mapping)),
            Event::Found(mapping) if wants(Info::LOOKUPS) => format!("found {}", mapping_text(&mapping)),
            Event::Absent(item) if wants(Info::ABSENT) => format!("{} is not mapped ({})", name(item), item.range()),
            Event::Copy { motion, item, host, device, len } if wants(Info::TRANSFERS) => match motion {
                Motion::ToDevice => format!("copy {} to the device: {len} bytes from {host} to {device}", name(item)),
                Motion::FromDevice => format!("copy {} to the host: {len} bytes from {device} to {host}", name(item)),
            },
            Event::Attached { slot, value } if wants(Info::TRANSFERS) => {
                format!("attach the pointer at {slot} to {value}")
            }
            Event::Launch { kernel, geometry } if wants(Info::KERNELS) => {
                let count = |count: u32| if count == 0 { "default".into() } else { count.to_string() };
                format!("launch {kernel}: teams {}, threads {}", count(geometry.teams[0]), count(geometry.threads[0]))
            }
            _ => return,
        };
        let place = location.position().map_or_else(String::new, |position| format!("{position}: "));
        let (line, more) = text.split_at(text.find('\n').unwrap_or(text.len()));
        let llvm = wants(Info::LLVM).then(|| llvm_phrase(event)).flatten().map(|it| format!(" [{it}]"));
        print(format_args!("device {device}: {place}{line}{}{more}", llvm.unwrap_or_default()));
    }
}

/// How LLVM's log starts its line for `event`, with the fields that scripts add up.
fn llvm_phrase(event: Event<'_>) -> Option<String> {
    let entry = |words: &str, mapping: MappingView| {
        let name = mapping.name.expression().unwrap_or_else(|| "unknown".into());
        format!("{words} HstPtrBegin={}, Size={}, Name={name}", mapping.host.begin, mapping.host.len())
    };
    Some(match event {
        Event::Begin(ConstructKind::Target, _) => "Entering OpenMP kernel".into(),
        Event::Begin(ConstructKind::Enter, _) => "Entering OpenMP data region".into(),
        Event::Begin(ConstructKind::Exit, _) => "Exiting OpenMP data region".into(),
        Event::Begin(ConstructKind::Update, _) => "Updating data within the OpenMP data region".into(),
        Event::Created(mapping) => entry("Creating new map entry with", mapping),
        Event::Removed(mapping) => entry("Removing map entry with", mapping),
        Event::Found(mapping) => entry("Mapping exists with", mapping),
        Event::Copy { motion, item, host, device, len } => {
            let way = match motion {
                Motion::ToDevice => format!("host to device, HstPtr={host}, TgtPtr={device}"),
                Motion::FromDevice => format!("device to host, TgtPtr={device}, HstPtr={host}"),
            };
            let name = item.name.expression().unwrap_or_else(|| "unknown".into());
            format!("Copying data from {way}, Size={len}, Name={name}")
        }
        Event::Launch { kernel, .. } => format!("Launching kernel {kernel}"),
        _ => return None,
    })
}

fn name(item: &Item) -> String {
    item.name.expression().unwrap_or_else(|| "unnamed data".into())
}

fn construct_text(kind: ConstructKind, construct: &Construct<'_>) -> String {
    let mut text = kind.to_string();
    for item in construct.items.iter() {
        let subject = Subject::of_item(item, kind, construct.location);
        let _ = match item.role {
            Role::Literal => write!(text, "\n  firstprivate({}), by value", name(item)),
            Role::Attach | Role::Capture => write!(text, "\n  attach({}), the pointer at {}", name(item), item.slot),
            Role::Strided => write!(text, "\n  {subject}, strided over {}", construct.items.strided(item).extent()),
            Role::Pointer if item.flags.contains(MapFlags::USE_DEVICE) => {
                write!(text, "\n  use_device({})", name(item))
            }
            _ => write!(text, "\n  {subject}, {}", subject.range),
        };
    }
    text
}

fn mapping_text(mapping: &MappingView) -> String {
    let subject = Subject::of_mapping(mapping);
    let name = subject.name.as_deref().unwrap_or("unnamed data");
    let mut text = format!("{name}: {}, device copy at {}, count ", mapping.host, mapping.device);
    text += &if mapping.lifetime.is_counted() { mapping.counts.dynamic.to_string() } else { "infinite".into() };
    if mapping.counts.hold != 0 {
        text += &format!(", hold {}", mapping.counts.hold);
    }
    subject.position.iter().fold(text, |text, position| format!("{text}, mapped at {position}"))
}

/// One line for the device, and one for each mapping.
pub fn table_text(environment: &dyn DeviceView) -> String {
    let mappings = environment.mappings();
    let title = format!("device {}: mappings: {}", environment.number(), mappings.len());
    mappings.iter().fold(title, |text, mapping| text + "\n  " + &mapping_text(mapping))
}
