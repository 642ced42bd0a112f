"""What other libraries call our settings, so that an error can give our name and its meaning."""

from collections.abc import Collection

_ENTROPY = "with the opposite sign: -0.01 rewards entropy as 0.01 does elsewhere"
_BY_MEANING = {
    ("entropy_coeff", _ENTROPY): "ent_coef ent_coeff entropy_coef entropy_weight entropy_cost",
    ("alpha", ""): "ent_coef temperature",
    ("vf_loss_coeff", "which weighs half the squared error"): "vf_coef value_loss_coef vf_coeff",
    ("steps", ""): "total_timesteps total_steps timesteps n_timesteps train_total_steps max_steps",
    ("rollout_steps", ""): "n_steps num_steps step_nums sample_batch_steps rollout_fragment_length",
    ("n_step", ""): "n_steps nstep estimation_step",
    ("num_envs", ""): "n_envs env_num",
    ("lr", ""): "learning_rate initial_lr start_lr",
    ("actor_lr", "and the critic has a rate of its own"): "learning_rate lr policy_lr",
    ("critic_lr", ""): "q_lr",
    ("lr_decay", ""): "anneal_lr",
    ("epochs", ""): "n_epochs update_epochs num_sgd_iter ppo_epoch",
    ("batch_size", "in rows"): "minibatch_size num_minibatches sgd_minibatch_size",
    ("clip_param", ""): "clip_range clip_coef eps_clip",
    ("clip_value_loss", "which is on or off, and uses clip_param"): "clip_range_vf clip_vloss",
    ("normalize_advantages", ""): "normalize_advantage norm_adv",
    ("normalize_obs", ""): "norm_obs normalize",
    ("normalize_reward", ""): "norm_reward",
    ("gae_lambda", ""): "lambda lam",
    ("gamma", ""): "discount discount_factor",
    ("memory_size", ""): "buffer_size replay_size",
    ("warmup_steps", ""): "learning_starts start_timesteps start_steps",
    ("updates_per_step", "which is gradient_steps / train_freq"): "gradient_steps train_freq",
    ("target_every", "in updates"): "target_update_interval target_network_frequency",
    ("epsilon_steps", "in steps"): "exploration_fraction",
    ("epsilon_start", ""): "exploration_initial_eps start_e",
    ("epsilon_end", ""): "exploration_final_eps end_e",
    ("her_goals", ""): "n_sampled_goal replay_buffer_class",
    ("noise_sigma", ""): "action_noise expl_noise exploration_noise",
    ("policy_freq", ""): "policy_delay policy_frequency",
    ("policy_noise", ""): "target_policy_noise",
    ("noise_clip", ""): "target_noise_clip",
    ("hidden_sizes", "such as 64,64"): "net_arch policy_kwargs",
    ("activation", "by name"): "activation_fn",
    ("optimizer", "by name"): "optimizer_class",
    ("stop_at_return", ""): "reward_threshold",
    ("log_info", ""): "info_keywords",
    ("initial_log_std", ""): "log_std_init",
    ("eval_every", ""): "eval_freq",
    ("eval_episodes", ""): "n_eval_episodes",
    ("checkpoint_every", ""): "save_freq",
}


def our_name_for(name: str, settings: Collection[str], *, as_flag: bool = False) -> str:
    """Return " Here it is 'x'." if one of ``settings`` is known as ``name``, or an empty string."""
    for (ours, remark), theirs in _BY_MEANING.items():
        if ours in settings and name in theirs.split():
            spelled = f"--{ours.replace('_', '-')}" if as_flag else ours
            return f" Here it is {spelled!r}{remark and ', '}{remark}."
    return ""
