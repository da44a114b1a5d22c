//! Brings a communicator to life: join, load plans, agree, connect.

use std::sync::Arc;

use oxccl_plan::select::Target;

use super::agreement::agree;
use super::cache::Cache;
use super::executor::Executor;
use super::family::{Lineage, Relatives};
use super::handle::{Phase, State};
use super::lifecycle::in_progress;
use super::operators::Operators;
use super::prepare::Planner;
use super::selection::selector;
use super::submit::Submitter;
use super::threads::{INIT_THREAD, START_THREAD, concurrently};
use super::{Communicator, Intent, naming, planning};
use crate::base::call::rank_count;
use crate::base::error::{Code, Error, OrSystem, Result, fail};
use crate::base::log;
use crate::base::process::StandardFloats;
use crate::base::settings::{DeviceKind, Preferences, Settings};
use crate::control::{JoinRequest, LaunchInfo, Peers, UniqueId, spawn};
use crate::cuda::Device;
use crate::host::reduce::instruction_set;
use crate::plans;
use crate::trace::Trace;
use crate::transport;

/// Where the caller wants a communicator.
#[derive(Clone, Copy, Debug)]
pub enum DeviceChoice {
    /// `OXCCL_DEVICE`, the machine and the thread's current context decide.
    Default,
    Host,
    /// The GPU has this ordinal.
    Gpu(i32),
}

impl DeviceChoice {
    /// `None` is host memory. `setting` is `OXCCL_DEVICE`.
    pub fn find(self, setting: Option<DeviceKind>) -> Result<Option<Device>> {
        match self {
            Self::Default => Device::find(setting, None),
            Self::Host => Ok(None),
            Self::Gpu(ordinal) => match Device::find(None, Some(ordinal))? {
                None => fail!(
                    InvalidUsage,
                    "GPU {ordinal} is chosen, but there is no CUDA driver or no GPU"
                ),
                found => Ok(found),
            },
        }
    }
}

/// The setting up of one rank, which blocks until all ranks take part.
pub struct Init {
    pub communicator: Arc<Communicator>,
    request: JoinRequest,
    /// A bad setting is reported only after joining, so that the other ranks hear of it.
    settings: Result<Settings>,
    /// It is found on the caller's thread, and likewise reported late. `None` is host memory.
    device: Result<Option<Device>>,
    relatives: Option<Relatives>,
    pub preferences: Preferences,
}

impl Init {
    /// On a GPU, the rank takes the one with this `ordinal`, or else the thread's current one.
    pub fn new(id: UniqueId, rank: u32, ranks: u32, ordinal: Option<i32>) -> Self {
        Self::on(
            |settings| Device::find(settings.device, ordinal),
            JoinRequest::new(id, rank, ranks),
        )
    }

    pub fn on_device(id: UniqueId, rank: u32, ranks: u32, choice: DeviceChoice) -> Self {
        Self::on(|settings| choice.find(settings.device), JoinRequest::new(id, rank, ranks))
    }

    /// Joins the launcher's job. With no launcher, the process is the only rank.
    pub fn from_launcher(choice: DeviceChoice) -> Result<Self> {
        let settings = Settings::for_joining()?;
        let Some(launched) = LaunchInfo::from_launcher()? else {
            let id = UniqueId::rooted_here(&settings)?;
            return Ok(Self::on_device(id, 0, 1, choice).with_private_id());
        };
        let ranks = rank_count(launched.ranks)?;
        let init = Self::on_device(launched.unique_id(&settings)?, launched.rank, ranks, choice);
        Ok(if ranks == 1 { init.with_private_id() } else { init })
    }

    /// Says that the program never sees the id, so that a refused init cannot be repeated with it.
    pub fn with_private_id(mut self) -> Self {
        self.request.is_private = true;
        self
    }

    /// The rank takes the device and the config of its parent.
    pub(super) fn beside(request: JoinRequest, relatives: Relatives) -> Self {
        let parent = relatives.parent.clone();
        let init = Self::on(|_| Ok(parent.device), request);
        init.communicator.set_blocking(parent.is_blocking());
        parent.adopt(init.communicator.clone());
        Self {
            relatives: Some(relatives),
            preferences: parent.preferences.get().cloned().unwrap_or_default(),
            ..init
        }
    }

    fn on(find: impl FnOnce(Settings) -> Result<Option<Device>>, request: JoinRequest) -> Self {
        let (settings, JoinRequest { rank, ranks, .. }) = (Settings::from_env(), request);
        let device = settings.clone().and_then(find);
        let communicator = Communicator::allocate(rank, ranks, device.clone().ok().flatten());
        Self {
            communicator,
            request,
            settings,
            device,
            relatives: None,
            preferences: Preferences::default(),
        }
    }

    /// The communicator that the caller gets, unless it stays out of a split.
    pub fn result(&self) -> Option<Arc<Communicator>> {
        self.request.split.color.map(|_| self.communicator.clone())
    }

    /// Gives it up before it has begun.
    pub(super) fn refuse(self, reason: &Error) {
        self.communicator.fail(reason.clone());
        let Some(relatives) = self.relatives else {
            return self.request.refuse(reason);
        };
        relatives.return_id();
        relatives.parent.report_refusal(&[Intent::Child], reason);
    }

    fn run(self) -> Result<()> {
        let (communicator, _floats) = (self.communicator.clone(), StandardFloats::enter());
        log::scoped(|| self.join_and_set_up()).map_err(|error| communicator.fail(error))
    }

    fn join_and_set_up(self) -> Result<()> {
        let communicator = &self.communicator.clone();
        let joining = self.settings.clone().or_else(|_| Settings::for_joining())?;
        let stays_out = self.result().is_none();
        let parent = self.relatives.as_ref().map(|relatives| relatives.parent.clone());
        let wait = self
            .relatives
            .and_then(|relatives| relatives.wait(&self.request.id, communicator.is_blocking()));
        let can_all_come = move || wait.as_ref().map_or(Ok(()), |check| check());
        let mut peers =
            Peers::join(self.request, &joining, communicator.aborted.clone(), can_all_come)?;
        if stays_out {
            // Nobody holds this communicator, but its parent must see that it is no longer pending.
            communicator.fail(Error::new(Code::InvalidUsage, "the rank stayed out of the split"));
            return Ok(());
        }
        communicator.renumber(peers.rank(), peers.ranks());
        let ready = self.settings.and_then(|mut settings| {
            let preferences = communicator.preferences.get_or_init(|| self.preferences);
            settings.fill_in(preferences);
            let device = self.device?;
            if start_plugins(device, &peers, &settings)? {
                settings = Settings::from_env()?;
                settings.fill_in(preferences);
            }
            let mut state = set_up(communicator, device, &mut peers, settings)?;
            // This exchange comes last, so that no rank succeeds unless all do.
            let identity = naming::introduce(
                communicator,
                parent.as_deref(),
                self.request.thread,
                &mut peers,
            )?;
            if let Some(trace) = &mut state.submitter.trace {
                trace.introduce(&identity, peers.rank(), peers.ranks(), device);
            }
            Ok((state, identity))
        });
        let (mut state, identity) = ready.inspect_err(|error| peers.report(error))?;
        let lineage = Lineage::new(&state.submitter.membership, identity);
        // The communicator may hold its mailbox, so this must not hold the communicator.
        let own = Arc::downgrade(communicator);
        peers.mailbox().on_failure(move |error| _ = own.upgrade().map(|own| own.on_failure(error)));
        state.submitter.peers = Some(peers);
        communicator.start(state, lineage).map(|()| communicator.report_early_refusal())
    }
}

/// Runs them in the background if none of them is blocking. Their failures are then their own to report.
pub(super) fn start_inits(inits: Vec<Init>) -> Result<()> {
    if inits.is_empty() || inits.iter().any(|init| init.communicator.is_blocking()) {
        return run_inits(inits);
    }
    spawn(INIT_THREAD, || drop(run_inits(inits))).or_cannot(START_THREAD)?;
    Err(in_progress())
}

pub(super) fn run_inits(inits: Vec<Init>) -> Result<()> {
    concurrently(
        inits.into_iter().map(|init| (init.communicator.clone(), init)).collect(),
        Init::run,
    )
}

/// Starts vendors' net plugins, and says whether there are any. As in NCCL, a GPU's communicator does so
/// even on one host, so that ranks agree in what those set whatever communicators they had before.
fn start_plugins(device: Option<Device>, peers: &Peers, settings: &Settings) -> Result<bool> {
    let is_networked = peers.hosts().host_count() > 1 || settings.shared_memory_disabled;
    let _entered = device.map(|device| device.enter()).transpose()?;
    Ok((device.is_some() || is_networked) && transport::start_vendors(settings))
}

fn set_up(
    communicator: &Arc<Communicator>,
    device: Option<Device>,
    peers: &mut Peers,
    mut settings: Settings,
) -> Result<State> {
    let (rank, ranks) = (peers.rank(), peers.ranks());
    // This precedes an exchange, so that no rank can have ended before the last has the file open.
    let open = |path| Trace::open(path, peers.membership().hash(), rank, device);
    let trace = settings.trace.as_deref().and_then(open);
    transport::report_unloaded(&settings);
    let mut loaded = plans::load(&settings.plan_sources, ranks);
    if let Some(rejected) = loaded.rejected.first().filter(|_| settings.strict_plans) {
        fail!(InvalidUsage, "{rejected} (an error under OXCCL_STRICT_PLANS)");
    }
    let indexed = loaded.entries.clone();
    let conflicts = agree(peers, device, &mut settings, &mut loaded)?;
    let settings = &settings;
    let files = loaded.files();
    let (mut executor, survey) =
        Executor::connect(device, peers, settings, &files, communicator.aborted.clone())?;
    let mut selector = selector(&survey, executor.target(), settings, &loaded);
    planning::adopt(&survey, &mut selector, &mut executor, peers)?;
    let rma = communicator.connect_rma(&mut executor, peers, settings)?;

    let (machine, plans) = (&selector.machine, files.len());
    let memory = match selector.target {
        Target::Host { .. } => format!(
            "host memory ({} reductions, one link layout for all protocols)",
            instruction_set()
        ),
        Target::Cuda { .. } => "a GPU".into(),
    };
    let named = settings.name.as_ref().map(|name| format!(" in {name:?}")).unwrap_or_default();
    tracing::info!(
        "rank {rank} of {ranks}{named} is ready on {memory}; {machine} machine, {plans} plans"
    );
    let submitter = Submitter {
        communicator: communicator.clone(),
        rma,
        executor,
        trace,
        peers: None,
        membership: peers.membership(),
    };
    let cache = Cache::new(Planner::new(rank, selector, conflicts, indexed));
    let (operators, phase) = (Operators::default(), Phase::Active);
    Ok(State { cache, operators, phase, rma_limits: settings.rma, last_protocol: None, submitter })
}
