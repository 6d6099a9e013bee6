"""`gpufleet completion`, which prints the script for shell completion."""

import click
from click import shell_completion


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script for Tab completion. It covers commands, flags and host names.

    \b
    bash, in ~/.bashrc:  eval "$(gpufleet completion bash)"
    zsh, in ~/.zshrc after compinit:  eval "$(gpufleet completion zsh)"
    fish, once:  gpufleet completion fish > ~/.config/fish/completions/gpufleet.fish
    """
    completer = shell_completion.get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "gpufleet", "_GPUFLEET_COMPLETE").source())
