//! The list of dialects, and the enums that dispatch to them with no virtual call.

use muster_wire::fit::Fit;

use super::bootstrap::Bootstrap;
use super::client::Progress;
use super::paddle::Paddle;
use super::pytorch::{OldPyTorch, PyTorch};
use super::relay::Relay;
use super::torch_npu::TorchNpu;
use super::xgboost::XgBoost;
use super::{Context, Dialect, Role, Step};
use crate::jobs::{Job, ProtocolStates, Refusal};
use crate::settings::Protocol;
use crate::snapshot::{self as saved, Unfit};
use crate::store::{Address, Loader, Saver};

/// What is known of a dialect before a connection speaks it.
pub struct Description {
    pub opening: Opening,
    pub pins: &'static [Protocol],
    pub role: Role,
    pub recognise: fn(&[u8]) -> Fit,
    pub resemble: fn(&[u8]) -> Fit,
    pub refuse: fn(&Refusal, &mut Context<'_>),
    pub open: fn(&Context<'_>) -> AnyDialect,
}

macro_rules! dialects {
    ($($name:ident($held:ty),)*) => {
        /// What a connection's first bytes are.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Opening {
            $($name,)*
            Tls,
            Http,
            Unknown,
        }

        pub enum AnyDialect {
            $($name($held),)*
        }

        pub const DIALECTS: &[Description] = &[$(Description {
            opening: Opening::$name,
            pins: $name::PINS,
            role: $name::ROLE,
            recognise: $name::recognise,
            resemble: $name::resemble,
            refuse: $name::refuse,
            open: |cx| AnyDialect::$name($name::open(cx).into()),
        },)*];

        pub fn protocol_states() -> ProtocolStates {
            [$($name::job_state(),)*].into_iter().flatten().collect()
        }

        impl AnyDialect {
            #[inline]
            pub fn role(&self) -> Role {
                match self { $(Self::$name(_) => $name::ROLE,)* }
            }

            #[inline]
            pub fn step(&mut self, input: &[u8], cx: &mut Context<'_>) -> Result<Step, Refusal> {
                match self { $(Self::$name(it) => it.step(input, cx),)* }
            }

            #[inline]
            pub fn wake(&mut self, tag: u32) {
                match self { $(Self::$name(it) => it.wake(tag),)* }
            }

            #[inline]
            pub fn end_run(&mut self, cx: &Context<'_>) {
                match self { $(Self::$name(it) => it.end_run(cx),)* }
            }

            pub fn can_resume(&self) -> bool {
                match self { $(Self::$name(it) => it.can_resume(),)* }
            }

            pub fn can_share_turn(&self) -> bool {
                match self { $(Self::$name(it) => it.can_share_turn(),)* }
            }

            pub fn detach(&mut self, cx: &Context<'_>) {
                match self { $(Self::$name(it) => it.detach(cx),)* }
            }

            pub fn leave(&mut self, refusal: Option<&Refusal>, cx: &mut Context<'_>) -> Progress<()> {
                match self { $(Self::$name(it) => it.leave(refusal, cx),)* }
            }

            pub fn save(&self, saver: &mut Saver) -> Result<saved::Session, Unfit> {
                match self { $(Self::$name(it) => it.save(saver).map(saved::Session::$name),)* }
            }

            pub fn restore(
                from: saved::Session,
                job: &Job,
                address: Address,
                loader: &mut Loader,
            ) -> Result<Self, Unfit> {
                match from {
                    $(saved::Session::$name(it) => {
                        Ok(Self::$name($name::restore(it, job, address, loader)?.into()))
                    })*
                    saved::Session::Detecting { .. } | saved::Session::Gone {} => {
                        Err(Unfit("a connection speaks no protocol"))
                    }
                }
            }
        }
    };
}

// The most distinctive first bytes come first: a match counts once those above it are ruled out.
// Every connection pays for the largest entry, so the large ones are boxed.
dialects! {
    PyTorch(PyTorch),
    Relay(Box<Relay>),
    Paddle(Box<Paddle>),
    XgBoost(XgBoost),
    Bootstrap(Bootstrap),
    TorchNpu(TorchNpu),
    OldPyTorch(Box<OldPyTorch>),
}
