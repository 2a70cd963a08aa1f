//! The probe in a device's process: it passes orders and alarms on, and describes each image to the agent.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};

use ferry_check_wire::{Ask, Call, DeviceCall, LoadedImage, Ruling, Span};
use ferry_device::{Device, DeviceAddr, DeviceError, Module, Result};
use ferry_model::HostAddr;
use ferry_remote::{ImageObserver, Service};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::agent;

/// How every linker starts the index of the unwind tables. Pairs of offsets follow, from the twelfth byte on.
const UNWIND_INDEX: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

type Elf<'a> = ElfFile64<'a, LittleEndian>;

pub fn service(device: Arc<dyn Device>) -> Result<Service> {
    extern "C" fn ask(alarm: *const u8, len: usize) -> Ruling {
        let mut ruling = [Ruling::Stop as u8];
        // SAFETY: the agent passes `len` bytes.
        ferry_remote::ask_host(unsafe { std::slice::from_raw_parts(alarm, len) }, &mut ruling);
        [Ruling::Excused, Ruling::Reported].into_iter().find(|&it| it as u8 == ruling[0]).unwrap_or(Ruling::Stop)
    }
    agent::load()?;
    call(DeviceCall::Serve { ask: ask as Ask as usize })?;
    let apply = |orders: &[u8]| call(DeviceCall::Apply(orders.into())).err().as_ref().map(DeviceError::to_string);
    let notes = Box::new(move |orders: &[u8]| apply(orders).unwrap_or_default().into_bytes());
    Ok(Service { notes: Some(notes), images: Some(Box::new(Images::default())), ..Service::of(device) })
}

fn call(call: DeviceCall) -> Result<()> {
    agent::call(&Call::Device(call)).map(drop)
}

/// Where the code of each starts.
#[derive(Default)]
struct Images(Mutex<BTreeMap<u64, usize>>);

impl ImageObserver for Images {
    fn loaded(&self, number: u64, image: &[u8], module: &dyn Module) -> Result<()> {
        let elf = Elf::parse(image).map_err(|error| DeviceError::new(error.to_string()))?;
        // One that exports nothing has no kernel, and no function that another's could call.
        let Some(loaded) = base(&elf, module).and_then(|base| describe(&elf, base)) else { return Ok(()) };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(number, loaded.code.begin);
        call(DeviceCall::Load(loaded))
    }

    fn starting(&self, indirect: &[(HostAddr, DeviceAddr)]) {
        _ = call(DeviceCall::Indirect(indirect.iter().map(|(host, device)| (host.0, device.0 as usize)).collect()));
    }

    fn unloading(&self, number: u64) {
        let code = self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&number);
        code.into_iter().for_each(|code| _ = call(DeviceCall::Unload(code)));
    }
}

fn base(elf: &Elf<'_>, module: &dyn Module) -> Option<usize> {
    elf.dynamic_symbols()
        .filter(ObjectSymbol::is_definition)
        .find_map(|symbol| {
            let found = module.variable(&CString::new(symbol.name().ok()?).ok()?).ok()??;
            Some((found.address.0 - symbol.address()) as usize)
        })
        .or_else(|| {
            Some((module.variable(c"_DYNAMIC").ok()??.address.0 - elf.section_by_name(".dynamic")?.address()) as usize)
        })
}

fn describe(elf: &Elf<'_>, base: usize) -> Option<LoadedImage> {
    let at = |address: u64, len: u64| Span::new(base + address as usize, len as usize);
    let text = elf.section_by_name(".text").filter(|text| text.size() != 0)?;
    let symbols =
        elf.symbols().chain(elf.dynamic_symbols()).filter(|it| it.kind() == SymbolKind::Text && it.is_definition());
    let unwound = unwound_functions(elf).into_iter().flatten().map(|start| at(start, 0));
    let functions = symbols.map(|symbol| at(symbol.address(), symbol.size())).chain(unwound).collect();
    let exports = elf.dynamic_symbols().filter(ObjectSymbol::is_definition);
    Some(LoadedImage {
        code: at(text.address(), text.size()),
        functions,
        exports: exports.filter_map(|it| Some((it.name().ok()?.into(), base + it.address() as usize))).collect(),
    })
}

/// The starts of the functions that have unwind tables, which a stripped image has kept.
fn unwound_functions<'a>(elf: &Elf<'a>) -> Option<impl Iterator<Item = u64> + use<'a>> {
    let section = elf.section_by_name(".eh_frame_hdr")?;
    let (start, pairs) = (section.address(), section.data().ok()?.strip_prefix(&UNWIND_INDEX)?.get(8..)?);
    let offsets = pairs.as_chunks().0.iter().step_by(2).map(|&offset| i32::from_le_bytes(offset));
    Some(offsets.map(move |offset| start.wrapping_add_signed(offset.into())))
}
