//! Allocation, presence and association. A routine's pointers are plain words, on whichever side they point to.

use std::ffi::c_int;

use ferry_core::{Error, Event, Fault, Result};
use ferry_device::{DeviceAddr, HostMemory};
use ferry_model::{HostAddr, HostRange};

use crate::host_blocks;
use crate::per_thread::with_bindings;
use crate::policy::{self, require, routine};
use crate::process::runtime;
use crate::{FAILURE, SUCCESS};

pub extern "C" fn omp_target_alloc(len: usize, device: c_int) -> DeviceAddr {
    routine("omp_target_alloc", DeviceAddr::NULL, || match policy::device(device)? {
        _ if len == 0 => Ok(DeviceAddr::NULL),
        Some(environment) => environment.allocate(len),
        None => host_blocks::allocate(None, HostMemory::Pinned, len).map(DeviceAddr::from_host),
    })
}

/// Frees every kind of block, because libomp 13 to 15 knows no other routine.
pub unsafe extern "C" fn omp_target_free(address: DeviceAddr, device: c_int) {
    if address.is_null() {
        return;
    }
    routine("omp_target_free", (), || {
        let device = policy::device(device)?;
        if device.is_some_and(|it| it.free(address).is_ok())
            // SAFETY: the program has finished with the block.
            || unsafe { host_blocks::free(address.to_host()) }
        {
            return Ok(());
        }
        let owner = runtime().environments().find(|environment| environment.has_allocated(address));
        device.map(|it| &**it).or(owner).inspect(|environment| environment.emit(Event::BadFree(address)));
        let error = Error::from(Fault::BadFree { address, owner: owner.map(|owner| owner.number()) });
        Err(if let Some(environment) = device { error.on(environment.number()) } else { error })
    });
}

pub use self::omp_target_alloc as llvm_omp_target_alloc_device;
pub use self::omp_target_free as llvm_omp_target_free_device;
pub use self::omp_target_free as llvm_omp_target_free_host;
pub use self::omp_target_free as llvm_omp_target_free_shared;

fn allocate_host(name: &str, kind: HostMemory, len: usize, device: c_int) -> HostAddr {
    routine(name, HostAddr::NULL, || match len {
        0 => Ok(HostAddr::NULL),
        _ => host_blocks::allocate(policy::device(device)?.map(|it| &**it), kind, len),
    })
}

pub extern "C" fn llvm_omp_target_alloc_host(len: usize, device: c_int) -> HostAddr {
    allocate_host("llvm_omp_target_alloc_host", HostMemory::Pinned, len, device)
}

pub extern "C" fn llvm_omp_target_alloc_shared(len: usize, device: c_int) -> HostAddr {
    allocate_host("llvm_omp_target_alloc_shared", HostMemory::Managed, len, device)
}

pub extern "C" fn llvm_omp_target_lock_mem(host: HostAddr, len: usize, device: c_int) -> DeviceAddr {
    routine("llvm_omp_target_lock_mem", DeviceAddr::NULL, || {
        require(!host.is_null(), "the pointer")?;
        match policy::device(device)? {
            Some(environment) => Ok(environment.device().pin(HostRange::new(host, len))?),
            None => Ok(DeviceAddr::from_host(host)),
        }
    })
}

pub extern "C" fn llvm_omp_target_unlock_mem(host: HostAddr, device: c_int) {
    routine("llvm_omp_target_unlock_mem", (), || {
        policy::device(device)?.map_or(Ok(()), |environment| Ok(environment.device().unpin(host)?))
    });
}

/// The host has no dynamic shared memory.
pub extern "C" fn llvm_omp_target_dynamic_shared_alloc() -> HostAddr {
    HostAddr::NULL
}

pub use self::llvm_omp_target_dynamic_shared_alloc as llvm_omp_get_dynamic_shared;

/// `reveals` says that the program gets the address. Under unified shared memory that is the host's, if nothing is mapped.
fn mapped_address(host: HostAddr, device: c_int, reveals: bool) -> Result<Option<DeviceAddr>> {
    let unchanged = DeviceAddr::from_host(host);
    let environment = match policy::device(device)? {
        _ if host.is_null() => return Ok(None),
        Some(environment) => environment,
        None => return Ok(Some(unchanged)),
    };
    let mapped = with_bindings(|bindings| bindings.to(environment).map(|it| it.mapped_address(host, reveals)))?;
    Ok(mapped.or((reveals && environment.shares_host_memory()).then_some(unchanged)))
}

pub extern "C" fn omp_target_is_present(host: HostAddr, device: c_int) -> c_int {
    routine("omp_target_is_present", 0, || Ok(mapped_address(host, device, false)?.is_some().into()))
}

pub extern "C" fn omp_get_mapped_ptr(host: HostAddr, device: c_int) -> DeviceAddr {
    routine("omp_get_mapped_ptr", DeviceAddr::NULL, || {
        let address = mapped_address(host, device, true)?.unwrap_or_default();
        policy::device(device)?.inspect(|environment| environment.emit(Event::Revealed(address)));
        Ok(address)
    })
}

pub extern "C" fn omp_target_is_accessible(host: HostAddr, len: usize, device: c_int) -> c_int {
    routine("omp_target_is_accessible", 0, || {
        let reached = policy::device(device)?.is_none_or(|environment| environment.device().info().reaches_host);
        Ok((!host.is_null() && (reached || host_blocks::is_shared(HostRange::new(host, len)))).into())
    })
}

fn not_the_host() -> Fault {
    Fault::Argument { what: "the device is the host".into(), help: "only another device can have associations" }
}

pub extern "C" fn omp_target_associate_ptr(
    host: HostAddr,
    storage: DeviceAddr,
    len: usize,
    offset: usize,
    device: c_int,
) -> c_int {
    routine("omp_target_associate_ptr", FAILURE, || {
        require(!host.is_null(), "the host pointer")?;
        require(!storage.is_null(), "the device pointer")?;
        let environment = policy::device(device)?.ok_or_else(not_the_host)?;
        environment.associate(HostRange::new(host, len), storage + offset).map(|()| SUCCESS)
    })
}

pub extern "C" fn omp_target_disassociate_ptr(host: HostAddr, device: c_int) -> c_int {
    routine("omp_target_disassociate_ptr", FAILURE, || {
        require(!host.is_null(), "the host pointer")?;
        policy::device(device)?.ok_or_else(not_the_host)?.disassociate(host).map(|()| SUCCESS)
    })
}
