"""The main command, which runs a study and then prints its results."""

import argparse

from cl_jax.cli import language
from cl_jax.cli.process import join_hosts, share_gpu_memory, tune_process
from cl_jax.cli.summary import print_summary
from cl_jax.config.schema import FLAGS
from cl_jax.errors import InputError
from cl_jax.experiment.classifier_run import classifier_folder, run_classifier
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request.making import make_request
from cl_jax.experiment.study import run_study
from cl_jax.language.request import as_language
from cl_jax.storage.hosts import is_leader, together


def train(options: argparse.Namespace) -> None:
    flags = {key: value for key in FLAGS if (value := getattr(options, key)) is not None}
    if (given := as_language(options.settings | flags, options.config)) is not None:
        language.train(given, options.distributed)
        return
    request, distributed = make_request(options.settings | flags, options.config), options.distributed
    if distributed is None and (folder := classifier_folder(request, Custom())):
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
