//! What transfers would cost between a host and a GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Each copy takes the latency, and its bytes at the bandwidth.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub gigabytes_per_second: f64,
    pub latency_microseconds: f64,
}

impl Default for Link {
    fn default() -> Self {
        Self::PCIE_4
    }
}

impl Link {
    /// Sixteen lanes, at four fifths of their nominal 31.5 GB/s.
    const PCIE_4: Self = Self { gigabytes_per_second: 25.0, latency_microseconds: 10.0 };

    pub const BANDWIDTH: &str = "a number of GB/s above zero";
    pub const LATENCY: &str = "a number of microseconds";

    pub fn parse_bandwidth(text: &str) -> Option<f64> {
        Self::parse_latency(text).filter(|&number| number > 0.0)
    }

    pub fn parse_latency(text: &str) -> Option<f64> {
        text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
    }

    pub fn with(self, bandwidth: Option<f64>, latency: Option<f64>) -> Self {
        Self {
            gigabytes_per_second: bandwidth.unwrap_or(self.gigabytes_per_second),
            latency_microseconds: latency.unwrap_or(self.latency_microseconds),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        if self == Self::PCIE_4 { "PCIe 4" } else { "the given link" }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} GB/s, {} µs a copy)", self.name(), self.gigabytes_per_second, self.latency_microseconds)
    }
}
