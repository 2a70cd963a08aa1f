//! Starts a loaded image, which maps its variables and runs its constructors, and stops it again.

use std::ffi::CStr;

use ferry_device::{DeviceAddr, DeviceError, Launch, Module, Op, Queue};
use ferry_model::{Entry, EntryKind, HostAddr, HostRange, Library, Name};

use crate::environment::Environment;
use crate::error::{Fault, Result};
use crate::event::Event;
use crate::table::{Cursor, Lifetime, NewMapping, POINTER_LEN};

/// Returns the host addresses that it mapped. `keep` copies a name, to outlive its library.
pub fn start(
    environment: &Environment,
    library: &Library<'_>,
    module: &dyn Module,
    keep: impl Fn(&CStr) -> &'static CStr,
) -> Result<Vec<HostAddr>> {
    let (mut globals, mut indirect, mut stores) = (Vec::new(), Vec::new(), Vec::new());
    for entry in &library.entries {
        let Some((mut host, mut device)) = locate(entry, module).map_err(|error| error.on(environment.number))? else {
            continue;
        };
        match entry.kind {
            EntryKind::Indirect => {
                // The function itself is mapped, so that pointers to it are translated.
                (host, device) = (HostRange::new(entry.address, 1), read_pointer(environment, device)?);
                indirect.push((entry.address, device));
            }
            EntryKind::Vtable { size } => {
                // An object points to some slot of its table.
                let table = read_pointer(environment, device)?;
                indirect.extend((0..size).step_by(POINTER_LEN).map(|slot| (entry.address + slot, table + slot)));
                continue;
            }
            EntryKind::Reference { target } if environment.shares_host_memory() => {
                stores.push(Op::Store { to: device, word: target.0 as u64 });
            }
            _ => {}
        }
        let kept = Name::from_static(keep(&entry.name), library.notation);
        match map_global(environment, host, device, kept)? {
            None => {
                globals.push(entry.address);
                environment.emit(Event::Declared { name: &entry.name, host, device });
            }
            Some(first) if first != device && entry.kind != EntryKind::Indirect => {
                module.share(&entry.name, first).map_err(|error| environment.fail(error))?;
            }
            Some(_) => {}
        }
    }
    environment.with_queue(|queue| {
        // SAFETY: each store writes a pointer variable of the module.
        unsafe { queue.transfer(&stores) }?;
        module.start(queue, &indirect)?;
        run_entries(module, queue, library.entries.iter(), EntryKind::Constructor)
    })?;
    Ok(globals)
}

/// Runs the image's destructors, if its device can still be used.
pub fn stop(environment: &Environment, library: &Library<'_>, module: &dyn Module) -> Result<()> {
    if environment.device.is_gone() {
        return Ok(());
    }
    environment.with_queue(|queue| {
        run_entries(module, queue, library.entries.iter().rev(), EntryKind::Destructor)?;
        module.stop(queue)
    })
}

/// Where an entry's variable is on both sides, if it has one.
fn locate(entry: &Entry, module: &dyn Module) -> Result<Option<(HostRange, DeviceAddr)>> {
    let size = match entry.kind {
        EntryKind::Variable { size } => size,
        EntryKind::Reference { .. } | EntryKind::Indirect | EntryKind::Vtable { .. } => POINTER_LEN,
        EntryKind::Kernel | EntryKind::Constructor | EntryKind::Destructor => return Ok(None),
    };
    let name = || entry.name.to_string_lossy().into_owned();
    let symbol = match module.variable(&entry.name)? {
        Some(symbol) => symbol,
        // The device linker drops a reference or a table that no kernel uses.
        None if matches!(entry.kind, EntryKind::Reference { .. } | EntryKind::Vtable { .. }) => return Ok(None),
        None => return Err(Fault::MissingVariable(name()).into()),
    };
    match symbol.size.filter(|&other| other != size) {
        Some(other) => {
            Err(Fault::VariableSize { name: name(), host: size, other, other_is: "the device image" }.into())
        }
        None => Ok(Some((HostRange::new(entry.address, size), symbol.address))),
    }
}

fn read_pointer(environment: &Environment, variable: DeviceAddr) -> Result<DeviceAddr> {
    let mut value = DeviceAddr::NULL;
    let read = Op::Download { to: HostAddr::of(&raw mut value), from: variable, len: POINTER_LEN };
    // SAFETY: the variable is a pointer, and `value` outlives the wait.
    environment.with_queue(|queue| unsafe { queue.transfer(&[read]) })?;
    Ok(value)
}

/// A weak duplicate shares its host address, and so is mapped already. Returns that device copy.
fn map_global(
    environment: &Environment,
    host: HostRange,
    device: DeviceAddr,
    name: Name,
) -> Result<Option<DeviceAddr>> {
    let (mut table, cursor) = (environment.lock_when_quiet(host), &mut Cursor::default());
    let Some((mapped, id)) = table.first_overlapping(host, cursor) else {
        table.insert(NewMapping::uncounted(host, device, Lifetime::Global, name), cursor);
        return Ok(None);
    };
    if mapped == host {
        return Ok(Some(table[id].device));
    }
    let name = name.expression().unwrap_or_default();
    Err(environment.fail(Fault::VariableSize { name, host: host.len(), other: mapped.len(), other_is: "another file" }))
}

fn run_entries<'a>(
    module: &dyn Module,
    queue: &mut dyn Queue,
    entries: impl Iterator<Item = &'a Entry>,
    kind: EntryKind,
) -> Result<(), DeviceError> {
    for entry in entries.filter(|entry| entry.kind == kind) {
        let missing = || DeviceError::new(format!("the device image lacks {}", entry.name.to_string_lossy()));
        let kernel = module.kernel(&entry.name)?.ok_or_else(missing)?;
        // SAFETY: constructors and destructors take no arguments.
        unsafe { queue.launch(Launch::on_one_thread(kernel)) }?;
    }
    Ok(())
}
