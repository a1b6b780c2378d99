# Each binding, without its .pyx suffix, and the C files beside it. Those are compiled once per tier.
# Every module is installed directly in aedfast._core.
modules = {
  '_runtime': ['peak.c'],
  'audio/_flac': ['flac.c'],
  'audio/_downmix': ['downmix.c'],
  'audio/_dc_offset': [],
  'audio/_polyphase': ['polyphase.c'],
  'filterbank/_filterbank': ['filters.c', 'responses.c', 'texture.c'],
  'gmm/_gmm': ['gmm.c', 'gmm_encode.c', 'gmm_seed.c'],
  'linear/_linear': ['linear.c'],
  'linear/_kernel_machine': ['kernel_machine.c'],
  'linear/_row_table': ['row_table.c'],
  'localizer/_segmenter': [],
  'localizer/_snr': ['snr.c'],
  'search/_quantized': ['quantized.c'],
  'spectrum/_descriptors': ['descriptors.c'],
  'spectrum/_spectrum': ['spectrum.c'],
}

tiers = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  avx2_companions = ['-mfma', '-mbmi', '-mbmi2', '-mlzcnt']
  tiers += {
    'avx2': ['-mavx2'] + avx2_companions,
    'avx512': ['-mavx512f', '-mavx512dq', '-mavx512vl', '-mavx512bw'] + avx2_companions,
  }
endif

cc = meson.get_compiler('c')
libraries = [
  dependency('openmp', required: get_option('openmp')),
  cc.find_library('m', required: false),
]
# c11 turns FMA contraction off. -ffast-math would set flush-to-zero for the whole process.
# clang-cl ignores GCC's -f options unless they are forwarded to Clang.
flag_prefix = cc.get_id() == 'clang-cl' ? '/clang:' : ''
flags = cc.get_supported_arguments(
  flag_prefix + '-ffp-contract=fast',
  flag_prefix + '-fno-math-errno',
  '-Wno-unknown-pragmas',
)
# Register-pressure-aware instruction scheduling makes the FFT 10% faster.
module_flags = {'_spectrum': cc.get_supported_arguments('-fschedule-insns', '-fsched-pressure')}
directives = ['boundscheck=False', 'wraparound=False', 'initializedcheck=False', 'cdivision=True']
fs = import('fs')
includes = include_directories('include')

foreach binding, file_names : modules
  name = fs.name(binding)
  sources = []
  foreach file_name : file_names
    sources += fs.parent(binding) / file_name
  endforeach
  tier_libraries = []
  foreach tier, tier_flags : sources.length() > 0 ? tiers : {}
    tier_libraries += static_library(
      name + '_' + tier,
      sources,
      c_args: flags + module_flags.get(name, []) + tier_flags + ['-DAED_TIER=' + tier],
      include_directories: includes,
      dependencies: libraries,
      gnu_symbol_visibility: 'hidden',
    )
  endforeach
  py.extension_module(
    name,
    binding + '.pyx',
    cython_args: [
      '--module-name', 'aedfast._core.' + name,
      '-X', ','.join(directives),
      '-I', meson.current_source_dir(),
      '-I', meson.current_source_dir() / 'include',
    ],
    include_directories: includes,
    c_args: cc.get_supported_arguments('-Wno-missing-field-initializers'),  # Cython's, on 3.15
    link_with: tier_libraries,
    dependencies: libraries,
    install: true,
    subdir: 'aedfast/_core',
  )
  py.install_sources(name + '.pyi', subdir: 'aedfast/_core')
endforeach
py.install_sources('__init__.py', subdir: 'aedfast/_core')
