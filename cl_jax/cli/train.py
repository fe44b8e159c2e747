"""The main command, which runs a study and then prints its results."""

import argparse

from cl_jax.cli import language
from cl_jax.cli.arguments import with_settings
from cl_jax.cli.process import join_hosts, share_gpu_memory, tune_process
from cl_jax.cli.summary import print_summary
from cl_jax.config.schema import FLAGS, TRAINING
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.experiment.classifier_run import classifier_folder, run_classifier
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request.making import make_request
from cl_jax.experiment.study import run_study
from cl_jax.language.request import as_language
from cl_jax.storage.hosts import is_leader, together

# A classifier takes no steps, holds no validation data out, and is tested after every task.
NOT_FOR_A_CLASSIFIER = {*TRAINING, "tensorboard", "devices", "vectorize", "checkpoint_every"}
NOT_FOR_A_CLASSIFIER |= {"data.valid_share", "data.calibrate", "data.test_every"}


def train(options: argparse.Namespace) -> None:
    flags = {key: value for key in FLAGS if (value := getattr(options, key)) is not None}
    given = with_settings(options, flags)
    if (for_language := as_language(given, options.config)) is not None:
        language.train(for_language, options.distributed)
        return
    request = make_request(given, options.config)
    distributed = options.distributed
    if distributed is None and (folder := classifier_folder(request, Custom())):
        _refuse_training_settings(given)
        if not request.launch.dry_run:
            tune_process()
        if tested := run_classifier(folder, request):
            print_summary([tested], [folder])
        return
    if request.launch.dry_run:
        print(prepare(request, Custom()).describe())
        return
    tune_process()
    if request.launch.jobs and not request.launch.slurm:
        share_gpu_memory()
    if distributed is not None:
        if request.launch.jobs or request.launch.slurm:
            raise InputError("--distributed shares one job between hosts, so it takes no --jobs or --slurm")
        join_hosts(distributed)
    with together():
        study = prepare(request, Custom())
    results = run_study(study, tune_process)
    if is_leader():
        print_summary(results, [study.method_folder(method) for method in study.choices])


def _refuse_training_settings(given: Settings) -> None:
    if unused := given.keys() & NOT_FOR_A_CLASSIFIER:
        raise InputError(f"{min(unused)} has no effect on a classifier, which this command makes: leave it out")
