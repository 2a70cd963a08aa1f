//! The forms of `OMP_DEFAULT_DEVICE` that libomp does not know. It keeps the default device, and reads only numbers.

use ferry_setup::DefaultDevice;

use crate::process::runtime;

const VARIABLE: &str = "OMP_DEFAULT_DEVICE";
/// No device has this number, so a construct that uses it is an error.
const INVALID: usize = i32::MAX as usize;

/// Has libomp start with the number that `choice` stands for. The devices depend on the images, so the first library
/// must have registered.
#[cold]
pub fn apply(choice: &DefaultDevice) {
    let number = match choice {
        DefaultDevice::Number => return,
        DefaultDevice::Initial => runtime().device_count(),
        DefaultDevice::Invalid => INVALID,
        DefaultDevice::First(selector) => runtime().first_selected(selector).unwrap_or(INVALID),
    };
    let (Some(text), Some(set)) = (std::env::var_os(VARIABLE), ferry_libomp::omp_set_default_device()) else { return };
    // SAFETY: the variable exists, so the C library only swaps one pointer, and frees neither text.
    unsafe {
        std::env::set_var(VARIABLE, number.to_string());
        ferry_sys::float::keeping_flags(|| set(number as i32));
        std::env::set_var(VARIABLE, text);
    }
}
