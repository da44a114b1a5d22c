//! What the `oxccl` command and the fuzzers use of the library. It may change in any release.

pub use crate::base::fabric::LoadedFabric;
pub use crate::base::settings::{DeviceKind, PlanSources, Settings, names as setting_names};

pub mod comm {
    pub use crate::comm::{Communicator, Unplanned, plan, selector, table};
}

pub mod control {
    #[cfg(fuzzing)]
    pub use crate::control::fuzz;
    pub use crate::control::{
        Cause, CauseKind, Diagnosis, JoinRequest, LaunchInfo, Peers, RankList, RankStatus, Status,
        Title, UniqueId, Wait, statuses,
    };
}

pub mod cuda {
    pub use crate::cuda::{
        Device, VisibleGpu, hardware, has_kernels, preview, preview_survey, visible_gpus,
    };
}

pub mod ffi {
    pub use crate::ffi::*;
}

pub mod host {
    pub use crate::host::capacity_for;
    pub use crate::host::reduce::{encode, instruction_set};
}

pub mod plans {
    pub use crate::plans::{Loaded, load, load_file, verify_file};
}

pub mod topology {
    pub use crate::topology::{Loaded, Route, Survey, load};
}

pub mod transport {
    pub use crate::transport::{Fault, Finding, Nic, Report, check, survey};
}
