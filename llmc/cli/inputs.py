from llmc.format.prompt_files import FORMATS, read_prompts

__all__ = ["FORMATS", "read_prompts"]
