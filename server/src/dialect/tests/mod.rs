//! The dialects with no socket and a fake clock. `world` knows no protocol; each of the other
//! modules tells stories in one.

mod bootstrap;
mod capture;
mod detection;
mod old_pytorch;
mod paddle;
mod pytorch;
mod relay;
mod torch_npu;
mod world;
mod xgboost;
