//! Modules, their variables and kernels, and launches.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Arc;

use super::devices::{DEFAULT_SHARED, MAX_SHARED, MAX_THREADS};
use super::{Out, give};
use crate::Driver;
use crate::error::{INVALID_VALUE, NOT_FOUND, Result, misuse};
use crate::image::{Function, Module, bytes_of};
use crate::ptx::{Grid, Program, Shape, Slot};
use crate::stream::Work;

#[doc(alias = "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK")]
const MAX_THREADS_ATTRIBUTE: c_int = 0;
#[doc(alias = "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES")]
const STATIC_SHARED_ATTRIBUTE: c_int = 1;
#[doc(alias = "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")]
const DYNAMIC_SHARED_ATTRIBUTE: c_int = 8;

/// `CUlaunchConfig`. Each attribute has 72 bytes, and its value starts at the eighth.
#[repr(C)]
struct LaunchConfig {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: usize,
    attributes: usize,
    count: c_uint,
}

impl Driver {
    /// The module, and `name` if the module has such a symbol.
    fn symbol<'a>(&mut self, module: usize, name: *const c_char) -> Result<(&Module, &'a str)> {
        let gpu = self.modules.get(module).gpu;
        self.require_current(gpu)?;
        // SAFETY: the caller of the API passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_str().map_err(|_| NOT_FOUND)?;
        let module = self.modules.get(module);
        if module.exports(name) { Ok((module, name)) } else { Err(NOT_FOUND) }
    }

    fn launch(
        &mut self,
        config: &LaunchConfig,
        function: usize,
        pointers: *const *const u8,
        extra: *const *const u8,
    ) -> Result<()> {
        let LaunchConfig { grid, block, shared_bytes, stream, attributes, count } = *config;
        // SAFETY: the caller of the API passes `count` attributes.
        if (0..count as usize).any(|index| unsafe { (*(attributes as *const [c_int; 18]).add(index))[2] } != 0) {
            misuse!("the stand-in does not model launch attributes that are set");
        }
        let (program, index) = self.kernel(function);
        let Function { module, dynamic_shared_limit, .. } = *self.functions.get(function);
        let stream = self.named_stream(stream)?;
        if self.modules.get(module).gpu != self.streams.get(stream).gpu {
            misuse!("the kernel and the stream belong to different contexts");
        }
        let shape = Shape { grid, block, dynamic_shared: shared_bytes as usize };
        let kernel = &program.functions[index];
        let fits = (1..=kernel.max_threads.unwrap_or(MAX_THREADS).into()).contains(&shape.threads())
            && shape.grid.iter().zip([i32::MAX as u32, 65535, 65535]).all(|(&it, most)| (1..=most).contains(&it));
        if !fits || shape.dynamic_shared > dynamic_shared_limit {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller passes the kernel's parameters.
        let arguments = unsafe { arguments(&kernel.parameters, pointers, extra) };
        self.enqueue(stream, Work::Kernel(Box::new(Grid::new(program, index, shape, arguments))))
    }

    fn kernel(&mut self, function: usize) -> (Arc<Program>, usize) {
        let Function { module, index, .. } = *self.functions.get(function);
        (Arc::clone(&self.modules.get(module).program), index)
    }
}

/// # Safety
/// `pointers` must have an entry for each slot, or else `extra` must list a buffer and then its size.
unsafe fn arguments(slots: &[Slot], pointers: *const *const u8, extra: *const *const u8) -> Vec<Vec<u8>> {
    let bytes = |(index, slot): (usize, &Slot)| {
        // SAFETY: the program passes the pointers that the driver's interface asks for.
        unsafe {
            let place = match (pointers.is_null(), extra.is_null()) {
                (false, true) => *pointers.add(index),
                (true, false) if *(*extra.add(3)).cast::<usize>() >= slot.offset + slot.len => {
                    (*extra.add(1)).add(slot.offset)
                }
                _ => misuse!("parameter {index} is missing, or is given in both ways"),
            };
            std::slice::from_raw_parts(place, slot.len).to_vec()
        }
    };
    slots.iter().enumerate().map(bytes).collect()
}

api! { driver;
    fn cuModuleLoadDataEx(module: Out<'_, usize>, image: *const u8) {
        // SAFETY: the caller passes a whole image.
        let loaded = driver.load(unsafe { bytes_of(image) })?;
        give(module, driver.modules.add(loaded))
    }

    fn cuModuleUnload(module: usize) {
        let Module { program, .. } = driver.modules.remove(module);
        if Arc::strong_count(&program) > 1 {
            misuse!("a kernel of the module is still queued");
        }
        program.release(&mut driver.memory);
        Ok(())
    }

    fn cuModuleGetGlobal_v2(address: Out<'_, u64>, len: Out<'_, usize>, module: usize, name: *const c_char) {
        let (module, name) = driver.symbol(module, name)?;
        let variable = module.program.variable(name).ok_or(NOT_FOUND)?;
        address.write(variable.address);
        give(len, variable.len)
    }

    fn cuModuleGetFunction(function: Out<'_, usize>, module: usize, name: *const c_char) {
        let (Module { program, .. }, name) = driver.symbol(module, name)?;
        let index = program.kernel(name).ok_or(NOT_FOUND)?;
        let dynamic_shared_limit = DEFAULT_SHARED.saturating_sub(program.shared_bytes);
        give(function, driver.functions.add(Function { module, index, dynamic_shared_limit }))
    }

    fn cuFuncGetAttribute(value: Out<'_, c_int>, attribute: c_int, function: usize) {
        let (program, index) = driver.kernel(function);
        give(value, match attribute {
            MAX_THREADS_ATTRIBUTE => program.functions[index].max_threads.unwrap_or(MAX_THREADS) as c_int,
            STATIC_SHARED_ATTRIBUTE => program.shared_bytes as c_int,
            DYNAMIC_SHARED_ATTRIBUTE => driver.functions.get(function).dynamic_shared_limit as c_int,
            _ => misuse!("the stand-in does not model attribute {attribute}"),
        })
    }

    fn cuFuncSetAttribute(function: usize, attribute: c_int, value: c_uint) {
        let (program, _) = driver.kernel(function);
        if attribute != DYNAMIC_SHARED_ATTRIBUTE || program.shared_bytes + value as usize > MAX_SHARED {
            return Err(INVALID_VALUE);
        }
        driver.functions.get(function).dynamic_shared_limit = value as usize;
        Ok(())
    }

    // Registers are not modelled, so the largest block is as good as any.
    fn cuOccupancyMaxPotentialBlockSize(blocks: Out<'_, c_int>, threads: Out<'_, c_int>, function: usize) {
        let (program, index) = driver.kernel(function);
        blocks.write(1);
        give(threads, program.functions[index].max_threads.unwrap_or(MAX_THREADS) as c_int)
    }

    fn cuFuncGetParamInfo(function: usize, number: usize, offset: Out<'_, usize>, len: Out<'_, usize>) {
        let (program, index) = driver.kernel(function);
        let slot = program.functions[index].parameters.get(number).ok_or(INVALID_VALUE)?;
        offset.write(slot.offset);
        give(len, slot.len)
    }

    fn cuLaunchKernel(
        function: usize, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: usize, pointers: *const *const u8, extra: *const *const u8
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: 0, count: 0 };
        driver.launch(&config, function, pointers, extra)
    }

    fn cuLaunchKernelEx(config: &LaunchConfig, function: usize, pointers: *const *const u8, extra: *const *const u8) {
        driver.launch(config, function, pointers, extra)
    }
}
